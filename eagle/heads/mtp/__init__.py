"""Multi-token prediction (MTP) heads, which some targets ship in their own checkpoints.

`head.py` is the network. `families.py` says where each family's checkpoint keeps the head's
tensors, `tensors.py` reads them from there, and `export.py` writes a trained head back.
"""
