"""The nouns that every part shares: trees, sampling, round records and protocols."""
