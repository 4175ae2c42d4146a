"""--adapt: a head that learns from the answers that it helps to decode.

- `traffic.py` keeps the recent answers with their features.
- `student.py` trains a copy of the head on those answers.
- `learner.py` tests the copy on answers that the copy has not trained on. The copy is put into use
  only if it would decode them in fewer rounds.
- `folder.py` stores the head in use.
- `loader.py` sets up these parts when decoding asks for the drafter.

docs/how-to/learning.md shows how to use --adapt.
"""
