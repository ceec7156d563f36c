"""Nearest-neighbor scores, and the rule for what is a copy."""
