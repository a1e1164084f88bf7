"""What the operators share that have nothing to tune."""
