"""The built-in operators as the CPU runs them: the matmul, experts, and a decoder's others."""
