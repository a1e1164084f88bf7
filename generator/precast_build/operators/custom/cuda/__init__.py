"""Users' operators that are written in CUDA."""
