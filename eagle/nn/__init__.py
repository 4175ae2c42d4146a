"""The layers and caches that targets and heads share, written in plain torch.

These are the reference implementations. A back end may replace one of them with a faster kernel,
and then checks that kernel against the version here.

- `layer.py`, `stack.py`, `rope.py` and `elementwise.py` define a Llama-style decoder, whose sizes
  `architecture.py` reads from a config.
- `slots.py` and `cache.py` give attention over a tree and a paged cache. `recurrent.py` and
  `state_cache.py` do the same for recurrent layers.
- `packing.py` and `ranges.py` give attention for training, over texts that lie end to end.
- `hub.py`, `checkpoint.py` and `weights.py` find a model's files and name its tensors.
"""
