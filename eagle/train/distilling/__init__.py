"""`eagle distill`: have the target write the conversations that a head will be trained on.

A head drafts best on the kind of text that its target writes. So every prompt is answered anew, by
the target in this process (`local.py`) or by a server (`served.py`). `jobs.py` describes the
conversations to write, and `run.py` shares them out and appends the results to the output file.
"""
