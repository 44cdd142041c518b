"""Model training and export. Requires a repository clone and the `train` extra."""
