"""Target models: run a block of tokens against a cache."""
