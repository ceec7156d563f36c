"""Assumption checks: the training set and the holdout are a random split, and the feature space detects copies."""

from dataclasses import dataclass, replace

import numpy as np

from byrote.features.pool import Pool
from byrote.stats.significance import compute_two_sided_p, compute_upper_p, generate_random_splits, sample_train_sums
from byrote.tasks.audit.results import Check

_CENTRALITY_P, _MIXING_P, _OVERLAP_P = 0.01, 0.005, 0.005
# One-sided. An imbalance this small hides little, but it can trigger a test.
_CENTRALITY_STRICT_P, _MIXING_STRICT_P = 0.05, 0.02
_MIN_OVERLAP_FRACTION = 0.01  # of the holdout; fewer shared items cannot change a verdict
_CONTROL_ITEM_COUNT, _MIN_CONTROL_RECALL = 32, 0.8


@dataclass(frozen=True)
class AssumptionCheck:
    check: Check
    imbalance: float  # the pool's deviation from a random split, on the scale of the excess
    favors_train: bool = False

    def apply_strict_threshold(self, has_positive_test: bool) -> "AssumptionCheck":
        """Apply the stricter threshold after a positive test, which an imbalance toward training items can cause."""
        return replace(self, check=replace(self.check, fired=True)) if has_positive_test and self.favors_train else self


def check_assumptions(
    pool: Pool, query_rows: np.ndarray, neighbors: np.ndarray, rng: np.random.Generator
) -> list[AssumptionCheck]:
    """Run the three assumption checks.

    `query_rows` are the pool rows of the leave-one-out queries, and `neighbors` (queries, 10) their nearest items.
    """
    return [
        _check_overlap(pool, rng),
        _check_centrality(pool, neighbors, rng),
        _check_mixing(pool, query_rows, neighbors[:, :5], rng),
    ]


def is_holdout_in_train(pool: Pool, rng: np.random.Generator) -> bool:
    """Test whether the holdout was taken from the training set.

    With few possible distinct rows, a valid holdout is also a subset of the training set, but not row for row.
    """
    train, holdout = (np.sort(split.fingerprints) for split in pool.splits)
    if not np.isin(holdout, train).all():
        return False
    return pool.space.is_continuous or np.array_equal(train, holdout) or _check_overlap(pool, rng).check.fired


def _check_overlap(pool: Pool, rng: np.random.Generator) -> AssumptionCheck:
    observed, null_statistics = pool.count_shared_items(rng)
    p_value = compute_upper_p(observed, null_statistics)
    surplus = float(observed - null_statistics.mean()) / int(np.count_nonzero(~pool.in_train))
    evidence = (
        f"{observed:,} items are in both the training set and the holdout; a random split would give "
        f"{null_statistics.mean():,.0f}."
    )
    is_triggered = p_value <= _OVERLAP_P and surplus >= _MIN_OVERLAP_FRACTION
    return AssumptionCheck(Check("separate_sets", "premise", is_triggered, evidence, p_value), max(surplus, 0))


def _check_centrality(pool: Pool, neighbors: np.ndarray, rng: np.random.Generator) -> AssumptionCheck:
    """Test the training set's in-degree in the nearest-neighbor graph."""
    degrees = pool.distribute_to_units(np.bincount(neighbors[neighbors >= 0], minlength=len(pool.tags)))
    observed = float(degrees[pool.in_train].sum())
    null_statistics = sample_train_sums(degrees, pool.in_train, rng)
    p_value = compute_two_sided_p(observed, null_statistics)
    train_fraction, expected = observed / max(float(degrees.sum()), 1), pool.train_fraction
    evidence = (
        f"Training items are {train_fraction:.1%} of the real items' nearest neighbors; {expected:.1%} is expected."
    )
    check = Check("same_processing", "premise", p_value <= _CENTRALITY_P, evidence, p_value)
    return AssumptionCheck(
        check,
        abs(train_fraction - expected) / (1 - expected),
        compute_upper_p(observed, null_statistics) <= _CENTRALITY_STRICT_P,
    )


def _check_mixing(
    pool: Pool, query_rows: np.ndarray, neighbors: np.ndarray, rng: np.random.Generator
) -> AssumptionCheck:
    """Test how often a query and its neighbor are in the same split. An item is represented by its first unit."""
    first_units = pool.member_units[np.cumsum(pool.item_sizes) - pool.item_sizes]
    edges = np.stack([np.broadcast_to(pool.unit_of_row[query_rows, None], neighbors.shape), first_units[neighbors]])
    edges = edges[:, (neighbors >= 0) & (edges[0] != edges[1])]
    units, unit_indices = np.unique(edges, return_inverse=True)
    left, right = unit_indices.reshape(edges.shape)

    def compute_agreement(labels: np.ndarray) -> np.ndarray:
        return (labels[left] == labels[right]).sum(axis=0, dtype=np.int32) / max(len(left), 1)

    observed = float(compute_agreement(pool.in_train[units]))
    null_statistics = np.concatenate(
        [compute_agreement(labels) for labels in generate_random_splits(len(units), pool.in_train, rng)]
    )
    p_value, expected = compute_two_sided_p(observed, null_statistics), float(null_statistics.mean())
    evidence = f"{observed:.1%} of the real items' nearest neighbors are in the same set; {expected:.1%} is expected."
    check = Check("well_mixed", "premise", p_value <= _MIXING_P, evidence, p_value)
    return AssumptionCheck(
        check,
        abs(observed - expected) / max(1 - expected, 1e-9),
        compute_upper_p(observed, null_statistics) <= _MIXING_STRICT_P,
    )


def run_positive_control(pool: Pool) -> Check | None:
    """Check that the search recovers degraded copies of training images. None if the space cannot make any."""
    if pool.space.make_positive_controls is None:
        return None
    rows = pool.order[pool.order < pool.train_row_count][:_CONTROL_ITEM_COUNT]
    controls = pool.space.make_positive_controls(rows)
    neighbors = pool.index.search(controls.reshape(-1, controls.shape[2]), augmenter=pool.space.augmenter)
    # A near-duplicate of the source may rank first by a small margin.
    is_near_best = neighbors.distances <= 1.2 * neighbors.distances[:, :1]
    is_source = neighbors.ids == pool.item_of_row[rows].repeat(controls.shape[1])[:, None]
    is_recovered = (is_source & is_near_best & (neighbors.distances < 0.9 * neighbors.distances[:, -1:])).any(axis=1)
    evidence = (
        f"{is_recovered.sum()} of {len(is_recovered)} positive controls (degraded copies of training images) "
        "were detected."
    )
    return Check("planted_control", "guard", bool(is_recovered.mean() < _MIN_CONTROL_RECALL), evidence)
