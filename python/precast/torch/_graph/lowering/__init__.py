"""Turns an exported program into a flat list of operator calls, for `precast-build compile`."""
