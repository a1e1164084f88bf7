"""Attention over paged or plain keys and values: `attention`, and its NumPy reference."""
