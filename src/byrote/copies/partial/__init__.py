"""Matchers of partial copies: regions of images, spans of sequences, and rare values in tables."""
