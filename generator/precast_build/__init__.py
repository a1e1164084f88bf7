"""The kernel generator behind the `precast-build` command. It has no public Python API."""
