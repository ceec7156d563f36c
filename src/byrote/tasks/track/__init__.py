"""Curvature and magnitude along the sampling trajectory of a prompt."""
