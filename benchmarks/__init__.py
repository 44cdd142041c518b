"""Benchmarks that produce the results in the docs."""
