"""Checks and times the kernels of the CPU."""
