"""Readers and writers of images, videos, bags, data sets, calibrations and trajectories."""
