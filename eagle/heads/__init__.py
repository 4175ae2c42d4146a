"""Trainable draft heads and their checkpoints."""
