"""`eagle distill`: have the target write the conversations that a head will be trained on.

A head drafts best on text like its target's own. So every prompt is answered anew, by the target in
this process (`local.py`) or by a server (`served.py`). `jobs.py` describes the conversations to
write, and `run.py` shares them out and appends the results to the output file.
"""
