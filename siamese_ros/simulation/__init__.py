"""Rendered sequences and camera rigs for the demo, the tests and training."""
