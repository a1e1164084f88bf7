"""`function(gate) * up`, as a call of its own and as the end of a matmul."""
