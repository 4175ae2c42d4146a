"""Turn a file of conversations into the batches that a head trains on.

1. `conversations.py` reads the rows, and `masks.py` tokenizes them and marks their answers.
2. `corpus.py` keeps the resulting samples. `reading.py` drives these first two steps.
3. `order.py` decides which samples each step and each forward pass gets.
4. `features.py` gives the target's hidden states of a sample: from the target itself, from a cache
   (`shards.py`), from a server (`served_features.py`) or from files (`feature_files.py`).
5. `batches.py` lays the samples of a pass and their features end to end.
"""
