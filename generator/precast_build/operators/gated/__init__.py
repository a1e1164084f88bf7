"""`function(gate) * up`, as a kernel of its own and as the end of a matmul."""
