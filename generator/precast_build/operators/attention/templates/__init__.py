"""The kernels of attention, and their parts. Only `Program.emit` imports these."""
