"""The questions that an evaluation asks.

A question is a conversation of one or more turns, with an id and perhaps a category and a
reference answer. `reader.py` reads questions from a file, and `sets.py` finds the file of a named
set such as MT-bench. `ids.py` and `spreadsheet.py` repair what a spreadsheet does to ids and
references. `dialogue.py` tracks a question while it is being answered.
"""
