"""Null distributions and p-values: random splits, and exact tail probabilities of counts."""

from collections.abc import Iterator

import numpy as np
from scipy.special import betainc, gammaln

from byrote.runtime.jit import jit_kernel

PERMUTATION_COUNT = 999
_BATCH_CELLS = 2**22


def generate_random_splits(tracked_count: int, in_train: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the labels of `tracked_count` units under random permutations of all of `in_train`.

    Each batch has shape (tracked_count, batch_size), with `PERMUTATION_COUNT` columns in total.
    """
    batch_size = max(_BATCH_CELLS // max(tracked_count, 1), 1)
    for start in range(0, PERMUTATION_COUNT, batch_size):
        uniforms = rng.random((tracked_count, min(batch_size, PERMUTATION_COUNT - start)), np.float32)
        yield _sample_labels(uniforms, len(in_train), int(in_train.sum()))


@jit_kernel()
def _sample_labels(uniforms: np.ndarray, unit_count: int, train_count: int) -> np.ndarray:
    labels = np.empty(uniforms.shape, np.bool_)
    remaining_train_counts = np.full(uniforms.shape[1], float(train_count))
    for unit in range(len(uniforms)):
        for split in range(uniforms.shape[1]):
            is_train = np.float64(uniforms[unit, split]) * (unit_count - unit) < remaining_train_counts[split]
            labels[unit, split] = is_train
            remaining_train_counts[split] -= is_train
    return labels


def sample_train_sums(weights: np.ndarray, in_train: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the training units' total weight under each random split."""
    nonzero_weights = weights[weights != 0]
    batches = generate_random_splits(len(nonzero_weights), in_train, rng)
    return np.concatenate([np.einsum("u,us->s", nonzero_weights, labels) for labels in batches])


def compute_upper_p(observed: float, null: np.ndarray) -> float:
    """Compute the permutation p-value (1 + #{null >= observed}) / (1 + #null); rounding errors count as ties."""
    return (1 + int(np.count_nonzero(null >= observed - 1e-9 * abs(observed)))) / (1 + len(null))


def compute_two_sided_p(observed: float, null: np.ndarray) -> float:
    return min(1.0, 2 * min(compute_upper_p(observed, null), compute_upper_p(-observed, -null)))


def compute_hypergeometric_tails(sample_size: int, train_count: int, holdout_count: int) -> np.ndarray:
    """Compute P(at least t of `sample_size` random units are training units), for t = 0..sample_size."""
    support = np.arange(max(sample_size - holdout_count, 0), min(sample_size, train_count) + 1)
    factorials = (support, train_count - support, sample_size - support, holdout_count - sample_size + support)
    log_weights = -sum(gammaln(count + 1) for count in factorials)
    weights = np.zeros(sample_size + 1)
    weights[support] = np.exp(log_weights - np.max(log_weights))
    tails = np.cumsum(weights[::-1])[::-1]
    return tails / tails[0]


def compute_rate_p(events: float, trials: float, reference_events: float, reference_trials: float) -> float:
    """Compute the one-sided p-value that the rate of rare events is at most the reference rate.

    It is conditional on the total event count: a binomial tail, written as a beta function to allow fractional counts.
    """
    if not events:
        return 1.0
    return float(betainc(events, reference_events + 1, trials / (trials + reference_trials)))


def compute_wilson_interval(proportion: float, sample_size: float, z: float = 1.96) -> tuple[float, float]:
    denominator = 1 + z**2 / sample_size
    center = (proportion + z**2 / (2 * sample_size)) / denominator
    variance = max(proportion * (1 - proportion), 0) / sample_size
    half_width = z * np.sqrt(variance + z**2 / (4 * sample_size**2)) / denominator
    return max(float(center - half_width), 0.0), min(float(center + half_width), 1.0)
