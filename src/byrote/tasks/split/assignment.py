"""Random assignment of groups to the holdout, and the excess that a holdout of that size can bound."""

import numpy as np

from byrote.stats.sample_sizes import DEFAULT_TOLERANCE, compute_default_sample_count, compute_simultaneous_z

_HOLDOUT_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
_Z = compute_simultaneous_z(10)


def sample_holdout_mask(group_ids: np.ndarray, holdout_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Sample a per-row mask of the holdout.

    Every subset with that number of groups is equally likely, whatever the group sizes, as the exact tests assume.
    """
    group_count = int(group_ids.max()) + 1
    return rng.permutation(group_count)[group_ids] < np.clip(round(holdout_fraction * group_count), 1, group_count - 1)


def estimate_min_excess(group_count: int, holdout_fraction: float) -> tuple[float, int]:
    """Estimate the tightest excess bound for a non-memorizing model in a sweep of ten checkpoints.

    A model's votes concentrate on some items, which is assumed to limit the effective sample size to half of
    `group_count`. Returns the bound and the sample count that it requires.
    """
    sample_count = compute_default_sample_count(1 - holdout_fraction, DEFAULT_TOLERANCE)
    variance = (1 - holdout_fraction) / holdout_fraction * (1 / sample_count + 2 / group_count)
    return min(_Z * float(np.sqrt(variance)), 1.0), sample_count


def choose_holdout_fraction(group_count: int) -> float:
    """Choose the smallest holdout fraction that can meet the default tolerance, up to 0.5."""
    return next(
        (
            fraction
            for fraction in _HOLDOUT_FRACTIONS
            if estimate_min_excess(group_count, fraction)[0] < 0.9 * DEFAULT_TOLERANCE
        ),
        _HOLDOUT_FRACTIONS[-1],
    )
