"""A random split into a training set and a holdout."""
