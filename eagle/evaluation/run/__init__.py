"""Answer questions with a model, and write the answer files. This is what `eagle eval` does.

`evaluation.py` turns the command's options into runs, where a run is one method with its answer
file. `runner.py` gives the questions to the runs in turn, `answering.py` decodes them turn by turn,
and `writer.py` makes the lines of the file. Lines are only ever appended, so an interrupted command
continues where it stopped. `ranks.py` shares the questions among several processes.
"""
