"""`precast.operator`: calls any of a pack's operators by its name."""
