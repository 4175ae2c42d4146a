"""Encoder-decoder targets: T5, BART and Whisper."""
