"""--adapt: a head that learns from the answers that it helps to decode.

`traffic.py` keeps the recent answers with their features. `student.py` trains a copy of the head on
them. `learner.py` tests that copy on answers that it has not trained on, and puts it into use only
if it would decode them in fewer rounds. `folder.py` stores the head in use, and `loader.py` opens
all of this as a drafter. docs/how-to/learning.md shows how to use it.
"""
