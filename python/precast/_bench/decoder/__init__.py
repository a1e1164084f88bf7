"""How the operators of a decoder's step are checked. They have nothing to measure."""
