"""Removal of the samples that copy training items."""
