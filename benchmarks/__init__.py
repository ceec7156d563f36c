"""Measurements behind docs/validation.md. Each runs alone as `python -m benchmarks.NAME`."""
