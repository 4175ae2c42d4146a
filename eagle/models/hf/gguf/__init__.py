"""Turn a GGUF file into the config, the tokenizer and the tensors of a transformers model."""
