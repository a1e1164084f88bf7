"""The TVM templates of the experts' products. Only emitting a program imports them."""
