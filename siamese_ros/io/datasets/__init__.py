"""Readers of image directories, either flat or in the layout of a public data set."""
