"""Tests of whether samples are closer to the training set than to the holdout, beyond chance."""
