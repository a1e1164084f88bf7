"""RMSNorm with a residual and with 8-bit results: `rms_norm`, and its NumPy reference."""
