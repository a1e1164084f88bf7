"""Operators other than the quantised matmul: choosing and launching them, with no array library."""
