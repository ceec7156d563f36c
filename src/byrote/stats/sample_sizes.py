"""The sample sizes and confidence levels that a sweep needs."""

import math

import numpy as np
from scipy.special import ndtri

DEFAULT_TOLERANCE = 0.10


def compute_simultaneous_z(checkpoint_count: int) -> float:
    """Compute z for one-sided 95% bounds that hold for all checkpoints at once, and are no tighter than an audit's."""
    return float(max(1.96, ndtri(1 - 0.05 / max(checkpoint_count, 1))))


def compute_default_sample_count(train_fraction: float, tolerance: float) -> int:
    """Compute the sample count at which sampling noise is about half of `tolerance`.

    A smaller holdout needs more samples.
    """
    required_count = train_fraction / (1 - train_fraction) * 20 / tolerance**2
    return int(np.clip(math.ceil(round(required_count) / 250) * 250, 1_000, 20_000))
