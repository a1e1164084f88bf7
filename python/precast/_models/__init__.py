"""Runs a file that `precast-build compile` wrote."""
