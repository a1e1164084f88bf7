"""`precast tune`: times the kernels that the installed packs already have."""
