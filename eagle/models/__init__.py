"""Target models: the native Llama decoder, transformers' own models, and chat templates."""
