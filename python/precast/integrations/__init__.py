"""Precast inside other programs. Each module imports its own program, and this package none."""
