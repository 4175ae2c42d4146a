"""Encoder-decoder models: T5, BART and Whisper.

The encoder runs once for each request, through transformers' own code. The decoder is run by one
loop of ours (`decoder.py`) over transformers' modules (`families.py`), so that it can verify trees.
`prompts.py` turns a question into the encoder's input, and `loading.py` builds the empty model.
"""
