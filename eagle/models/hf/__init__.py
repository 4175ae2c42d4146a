"""Run any causal language model through its own code in Hugging Face transformers."""
