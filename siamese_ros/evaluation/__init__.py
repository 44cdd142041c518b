"""Scoring against ground truth, and reports."""
