"""The logits processors. `processors.py` gives each request its own."""
