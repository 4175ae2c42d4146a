"""The questions that an evaluation asks.

A question is a conversation of one or more turns, with an id and perhaps a category and a reference
answer. `reader.py` reads questions from a file, and `sets.py` finds the file of a named set such as
MT-bench. `ids.py` and `spreadsheet.py` undo the changes that a spreadsheet program makes to ids and
reference answers. `dialogue.py` tracks a question while it is being answered.
"""
