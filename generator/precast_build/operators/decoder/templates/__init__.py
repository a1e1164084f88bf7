"""The kernels, as plain Python over TVM's IR builder. Only `emit` imports them."""
