"""`precast.torch.operator`: any of a pack's operators, registered with torch."""
