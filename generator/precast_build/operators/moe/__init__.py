"""Mixture-of-experts layers, whose two products are made from the matmul's parts."""
