"""Attention, and RoPE with the cache write, against the fastest kernels of other projects."""
