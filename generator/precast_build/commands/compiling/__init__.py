"""`precast-build compile`: from an exported program's flat list of calls to a model file."""
