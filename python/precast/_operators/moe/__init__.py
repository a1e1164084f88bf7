"""Mixture-of-experts layers: `prepare_experts`, `moe`, and their NumPy reference."""
