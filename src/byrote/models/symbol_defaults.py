"""Defaults of the symbol models, which the command line reads without importing torch."""

DEFAULT_SAMPLER_STEPS = 24  # sampler steps; benchmarks/sampler.py measures their effect on the overlaps
