"""Decoding and encoding of images and depth images."""
