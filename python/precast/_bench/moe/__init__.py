"""How layers of experts are checked and timed."""
