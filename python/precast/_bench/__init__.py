"""Checking and timing kernels on a GPU, with NumPy and the driver. Only routines need torch."""
