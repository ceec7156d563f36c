"""The nearest-training-item histogram of Garnier-Brun et al., and its KL divergence from that of unbiased samples."""

import numpy as np

from byrote.tasks.audit.results import Histogram

_QUANTILE_BIN_COUNT = 20
_MAX_HISTOGRAM_BINS = 40
_FLOOR_RESAMPLE_COUNT = 200


def compute_overlap_kl(
    generated: np.ndarray, unbiased: np.ndarray, continuous: bool, rng: np.random.Generator
) -> tuple[float, float]:
    """Compute KL(generated ‖ unbiased) of the distances to the nearest training item, in nats, and its floor.

    The floor is the mean KL between unbiased sets of these sizes. Each mismatch count is its own bin. Continuous
    distances are binned by the quantiles of `unbiased`, with one more bin for distances below all of them.
    """
    if continuous:
        edges = np.unique(np.quantile(unbiased, np.arange(_QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT))
        generated, unbiased = (np.searchsorted(edges, distances, side="right") for distances in (generated, unbiased))
    bins = np.unique(np.concatenate([generated, unbiased]))
    counts = [np.bincount(np.searchsorted(bins, values), minlength=len(bins)) for values in (generated, unbiased)]
    resampled_counts = (
        rng.multinomial(len(values), counts[1] / len(unbiased), _FLOOR_RESAMPLE_COUNT)
        for values in (generated, unbiased)
    )
    return float(_compute_kl(*counts)), float(_compute_kl(*resampled_counts).mean())


def _compute_kl(counts: np.ndarray, unbiased_counts: np.ndarray) -> np.ndarray:
    """Compute the KL divergence, with a pseudocount of 0.5 per bin so that an empty bin gives a finite value."""
    p, q = ((values + 0.5) / (values + 0.5).sum(axis=-1, keepdims=True) for values in (counts, unbiased_counts))
    return (p * np.log(p / q)).sum(axis=-1)


def compute_histogram(generated: np.ndarray, real: np.ndarray, length: int | None) -> Histogram:
    """Compute the histogram of distances or, given the sequence `length`, of overlaps (fractions of equal symbols)."""
    all_distances = np.concatenate([generated, real])
    if length is None:
        bin_count = int(np.clip(np.sqrt(len(all_distances)), 10, _MAX_HISTOGRAM_BINS))
        edges = np.linspace(0, float(np.quantile(all_distances, 0.995)) or 1, bin_count + 1)
        counts = [np.histogram(values.clip(max=edges[-1]), edges)[0].tolist() for values in (generated, real)]
        return Histogram("distance", edges.tolist(), *counts)
    bin_width = int(all_distances.max()) // _MAX_HISTOGRAM_BINS + 1
    edges = np.arange(-0.5, all_distances.max() + bin_width, bin_width)
    counts = [np.histogram(values, edges)[0][::-1].tolist() for values in (generated, real)]
    return Histogram("overlap", (1 - edges[::-1] / length).tolist(), *counts)
