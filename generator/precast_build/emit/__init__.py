"""From a kernel's name to CUDA source, launch facts and a checked cubin."""
