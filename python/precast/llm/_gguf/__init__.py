"""A model in a GGUF file: its config, its tokenizer and its tensors."""
