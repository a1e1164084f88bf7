"""Choosing tokens from logits: `sample`, its random numbers, and its NumPy reference."""
