"""`attention`, `rope`, `rms_norm` and `sample` as operators that torch can trace."""
