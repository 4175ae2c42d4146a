"""Run any language model through its own code in Hugging Face transformers.

This is the only folder that may rely on the private parts of transformers' models. An attribute
that must exist is read through `private.py`, so that a missing one is reported by its name.

`loading.py` and `packing.py` load a model. `probe.py` then tries these ways of running it, from the
fastest to the slowest:

1. `network.py` gives the model this package's attention and recurrence, for the `TunedDecoder`.
2. `tree_decoder.py` keeps the model's attention, and gives it our cache and a tree's mask.
3. `row_decoders.py` keeps the model's cache and mask too, and runs chains or single tokens.

`vision.py` runs a model's vision encoder, and `image_prefill.py` prefills a prompt that has images.
`seq2seq/` runs encoder-decoder models.
"""
