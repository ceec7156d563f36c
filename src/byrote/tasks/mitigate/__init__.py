"""Serving a memorized prompt without the copy."""
