"""Kernel packs: finding the installed ones, opening them, and binding their operators."""
