"""Pairs of a sample and its nearest training row."""

from dataclasses import dataclass

import numpy as np

from byrote.copies.scores import NeighborScores, divide_by_scales, smooth_distances
from byrote.data.samples import EncodedSamples
from byrote.features.pool import Pool
from byrote.features.previews import Id, Pair
from byrote.runtime.results import KeyAccess

_CLOSEST_PAIR_COUNT = 100


@dataclass(frozen=True)
class VerbatimMatch(KeyAccess):
    """A sample, and the first training item and holdout item that it equals."""

    generated: Id
    train: Id | None
    holdout: Id | None


def find_first_indices(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the first index in `keys` of each of `queries`, or -1."""
    distinct, first_indices = np.unique(keys, return_index=True)
    indices = np.searchsorted(distinct, queries).clip(max=len(distinct) - 1)
    return np.where(distinct[indices] == queries, first_indices[indices], -1)


class Pairing:
    """Builds the pairs of a result. Their ids are row indices."""

    def __init__(self, pool: Pool, generated: EncodedSamples, neighbor_scores: NeighborScores) -> None:
        self.pool, self.generated, self.neighbor_scores = pool, generated, neighbor_scores
        self.verbatim_rows = [find_first_indices(generated.fingerprints, split.fingerprints) for split in pool.splits]
        self.scores = divide_by_scales(smooth_distances(neighbor_scores.train_distances, pool), neighbor_scores.scales)

    def find_verbatim_matches(self) -> list[VerbatimMatch]:
        train, holdout = (*self.verbatim_rows, np.full(len(self.scores), -1))[:2]
        samples = np.flatnonzero((train >= 0) | (holdout >= 0))
        rows = zip(samples.tolist(), train[samples].tolist(), holdout[samples].tolist(), strict=True)
        return [
            VerbatimMatch(sample, *(None if row < 0 else row for row in split_rows)) for sample, *split_rows in rows
        ]

    def find_closest_pairs(self) -> list[Pair]:
        """List the top pairs by score and by distance, sorted by distance. Distance alone favors low-detail items."""
        distances, fingerprints, inexact = (
            self.neighbor_scores.train_distances,
            self.generated.fingerprints,
            self.verbatim_rows[0] < 0,
        )
        by_distance = np.lexsort((fingerprints, self.scores, inexact, distances))
        selected = np.union1d(
            by_distance[:_CLOSEST_PAIR_COUNT],
            np.lexsort((fingerprints, distances, self.scores, inexact))[:_CLOSEST_PAIR_COUNT],
        )
        return self.pair_with_nearest(by_distance[np.isin(by_distance, selected)])

    def find_leak_pairs(self, units: np.ndarray, best_samples: np.ndarray) -> list[Pair]:
        """Pair each of the training `units` with its lowest-scoring sample. `best_samples` has one for each item."""
        pool = self.pool
        has_sample = best_samples[pool.member_items] >= 0
        members, samples = pool.member_units[has_sample], best_samples[pool.member_items[has_sample]]
        ranked = np.argsort(self.neighbor_scores.scores[samples], kind="stable")
        best = samples[ranked][find_first_indices(units, members[ranked])] if len(units) else units
        return (
            self.pair_with_nearest(best)
            if pool.is_grouped
            else self._build_pairs(best, find_first_indices(units, pool.unit_of_row))
        )

    def pair_with_nearest(self, samples: np.ndarray) -> list[Pair]:
        return self._build_pairs(samples, self.find_nearest_rows(samples))

    def find_nearest_rows(self, samples: np.ndarray) -> np.ndarray:
        pool = self.pool
        if pool.is_grouped and len(samples):
            queries = self.generated.rows[samples]
            rows = pool.train_row_index.search(queries, k=1, augmenter=pool.space.augmenter).ids[:, 0]
        else:
            rows = find_first_indices(self.neighbor_scores.train_items[samples], pool.item_of_row)
        return np.where(self.verbatim_rows[0][samples] >= 0, self.verbatim_rows[0][samples], rows)

    def _build_pairs(self, samples: np.ndarray, rows: np.ndarray) -> list[Pair]:
        verbatim = self.generated.fingerprints[samples] == self.pool.fingerprints[rows]
        columns = samples, rows, self.neighbor_scores.train_distances[samples], self.scores[samples], verbatim
        return [Pair(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]
