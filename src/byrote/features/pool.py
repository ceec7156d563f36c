"""The training set and the holdout as one pool, in an order that is independent of each row's split.

An *item* is a possible nearest neighbor of a sample: a distinct row, or a group. A *unit* is what was randomly
assigned to a split, and therefore what the permutation tests shuffle: an original row, or a group. Duplicates form one
item with several units.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from byrote.data.samples import EncodedSamples
from byrote.features.comparison import FeatureSpace
from byrote.search import Index, SymbolIndex, VectorIndex
from byrote.stats.significance import PERMUTATION_COUNT, compute_upper_p

TRAIN, HOLDOUT = 1, 2  # bits of an item's tag
_OVERSAMPLING_P_THRESHOLD = 0.005


class DistinctRows(NamedTuple):
    """The pool's distinct rows, identified by the fingerprints of their raw values."""

    fingerprints: np.ndarray  # sorted
    multiplicities: np.ndarray  # the number of units with each fingerprint, corrected for oversampling
    in_train: np.ndarray
    in_holdout: np.ndarray


class Pool:
    """Row indices run through the training set and then the holdout. `groups` has a group code for each row."""

    def __init__(
        self, splits: Sequence[EncodedSamples], space: FeatureSpace, groups: np.ndarray | None, seed: int
    ) -> None:
        self.splits = splits
        self.space = space
        self.is_grouped = groups is not None
        self.fingerprints = np.concatenate([split.fingerprints for split in splits])
        self.train_row_count = len(splits[0].rows)
        row_in_train = np.arange(len(self.fingerprints)) < self.train_row_count
        hashes = np.concatenate([split.compute_row_hashes() for split in splits])
        rng = np.random.default_rng(seed)
        # Sort before shuffling, so that the result does not depend on the order of the files.
        self.order = rng.permutation(np.lexsort((row_in_train, self.fingerprints, hashes)))
        content_ids = self._renumber_keys(hashes)
        is_searched = np.zeros(len(content_ids), bool)
        is_searched[np.unique(content_ids, return_index=True)[1]] = True

        if groups is None:
            self._assign_items_and_units(content_ids, self._renumber_keys(np.arange(len(content_ids))), row_in_train)
            shared_count, null_counts = self.count_shared_items(rng)
            # Duplicates made after the split, as by oversampling, were not assigned independently.
            self.merged_duplicates = compute_upper_p(-shared_count, -null_counts) <= _OVERSAMPLING_P_THRESHOLD
            if self.merged_duplicates:
                self._assign_items_and_units(
                    content_ids, self._renumber_keys(2 * content_ids + row_in_train), row_in_train
                )
        else:
            units = self._renumber_keys(groups)
            # A row that occurs in several groups is a separate item. Otherwise those groups would mask each other.
            is_shared = np.bincount(np.unique(content_ids * len(units) + units) // len(units)) > 1
            items = self._renumber_keys(np.where(is_shared[content_ids], -1 - content_ids, units))
            self._assign_items_and_units(items, units, row_in_train)
            self.merged_duplicates = False
        self.index = self._build_index(self.item_of_row, is_searched)

    def _renumber_keys(self, keys: np.ndarray) -> np.ndarray:
        """Map `keys` to 0, 1, 2, ... by first occurrence in the shuffled order."""
        _, first_indices, inverse = np.unique(keys[self.order], return_index=True, return_inverse=True)
        ids = np.empty(len(keys), np.int64)
        ids[self.order] = np.argsort(np.argsort(first_indices))[inverse]
        return ids

    def _assign_items_and_units(
        self, item_of_row: np.ndarray, unit_of_row: np.ndarray, row_in_train: np.ndarray
    ) -> None:
        self.item_of_row, self.unit_of_row = item_of_row, unit_of_row
        self.in_train = np.bincount(unit_of_row, row_in_train) > 0
        self.train_fraction = float(self.in_train.mean())
        unit_count = len(self.in_train)
        self.member_items, self.member_units = np.divmod(np.unique(item_of_row * unit_count + unit_of_row), unit_count)
        self.item_sizes = np.bincount(self.member_items)
        train_member_counts = np.bincount(self.member_items, self.in_train[self.member_units])
        self.tags = (TRAIN * (train_member_counts > 0) + HOLDOUT * (train_member_counts < self.item_sizes)).astype(
            np.uint8
        )
        self.has_train = train_member_counts > 0

    def _build_index(self, labels: np.ndarray, is_searched: np.ndarray) -> Index:
        parts = [split.rows for split in self.splits]
        groups = [np.where(is_searched, labels, -1)]
        for start, split in zip((0, self.train_row_count), self.splits, strict=False):
            if split.crop_rows is not None and split.crop_source_rows is not None and len(split.crop_rows):
                parts.append(split.crop_rows)
                groups.append(groups[0][start + split.crop_source_rows])
        if not self.space.is_continuous:
            return SymbolIndex(parts, np.concatenate(groups))
        view_count = self.space.augmenter(parts[0][:1]).shape[1] if self.space.augmenter else 1
        return VectorIndex(parts, np.concatenate(groups), view_count=view_count)

    @cached_property
    def train_row_index(self) -> Index:
        """An index of individual training rows, which identifies the nearest row within a group."""
        rows = np.arange(len(self.item_of_row))
        return self._build_index(rows, rows < self.train_row_count)

    @cached_property
    def multiplicities(self) -> np.ndarray:
        """The number of units of each item. A factor common to all items is oversampling, and is divided out."""
        return self.item_sizes // np.gcd.reduce(self.item_sizes)

    @property
    def effective_size(self) -> int:
        """The number of units, corrected for oversampling."""
        return int(self.multiplicities.sum())

    @cached_property
    def distinct_rows(self) -> DistinctRows:
        fingerprints, content_of_row = np.unique(self.fingerprints, return_inverse=True)
        content_ids, units = np.divmod(
            np.unique(content_of_row * len(self.in_train) + self.unit_of_row), len(self.in_train)
        )
        counts, train_counts = np.bincount(content_ids), np.bincount(content_ids, self.in_train[units])
        return DistinctRows(fingerprints, counts // np.gcd.reduce(counts), train_counts > 0, train_counts < counts)

    def count_shared_items(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Count the items in both splits, and sample that count under independent assignment of the units."""
        sizes, counts = np.unique(self.item_sizes, return_counts=True)
        probabilities = (1 - self.train_fraction**sizes - (1 - self.train_fraction) ** sizes).clip(0, 1)
        null_counts = rng.binomial(counts, probabilities, (PERMUTATION_COUNT, len(sizes))).sum(axis=1)
        return int(np.count_nonzero(self.tags == TRAIN | HOLDOUT)), null_counts

    def distribute_to_units(self, amounts: np.ndarray) -> np.ndarray:
        return np.bincount(self.member_units, (amounts / self.item_sizes)[self.member_items])

    def compute_unit_minima(self, scores: np.ndarray) -> np.ndarray:
        minima = np.full(len(self.in_train), np.inf)
        np.minimum.at(minima, self.member_units, scores[self.member_items])
        return minima
