"""Encoder-decoder models: T5, BART and Whisper.

The encoder runs once for each request, through transformers' own code. The decoder must verify
trees, so `decoder.py` has its own loop over the decoder's layers. `families.py` picks out
transformers' modules for that loop. `prompts.py` turns a question into the encoder's input, and
`loading.py` builds the model without its weights.
"""
