"""Attention over a paged cache, and RoPE with the cache write."""
