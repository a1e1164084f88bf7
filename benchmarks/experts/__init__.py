"""The benchmarks of mixture-of-experts layers."""
