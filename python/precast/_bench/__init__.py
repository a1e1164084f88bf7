"""Checking and timing kernels on a GPU, with nothing but NumPy and the driver."""
