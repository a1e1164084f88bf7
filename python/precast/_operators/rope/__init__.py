"""Rotary position embeddings with the cache's write: `rope`, and its NumPy reference."""
