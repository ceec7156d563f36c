"""Checkpoint selection for a training run."""
