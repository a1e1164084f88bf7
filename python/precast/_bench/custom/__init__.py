"""Checking and timing users' operators, as `_spec/checks.py` describes."""
