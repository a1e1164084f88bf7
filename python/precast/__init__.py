"""Prebuilt, tuned low-bit matmul kernels for NVIDIA GPUs."""
