"""How the kernels that the backend shares with model files are checked. None is measured."""
