"""Copied cells of tables: rare values of one column, and rare combinations of two or three columns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, zip_longest
from typing import NamedTuple

import numpy as np

from byrote.copies.partial.contract import CANDIDATE_COUNT, STRONG_MATCH, Candidates
from byrote.features.parts import CellColumn, Parts
from byrote.features.pool import Pool
from byrote.features.previews import Overlap
from byrote.runtime.context import RunContext

_MAX_CHANCE_RATE = 0.01  # at which an unseen row matches some real row on a key
_STRONG_CHANCE_RATE = 2e-4
_MAX_COMBINED_COLUMNS, _MAX_COMBINATIONS = 16, 30
_MIN_RARE_COUNT, _MIN_RARE_FRACTION = 20, 0.05  # of the rows; with fewer, a rare value is only a rare category
_CODE_CHARACTER = re.compile(r"[\d@]")
_MAX_PRIOR_QUERY_COUNT = 10_000
_MAX_INSPECTED_VALUES = 2_000
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Key(NamedTuple):
    """Columns whose values identify a row."""

    names: tuple[str, ...]
    values: np.ndarray  # (pool rows + samples,): 0 where a cell is missing
    sorted_values: np.ndarray  # the rare values of the pool, once for each owner
    sorted_rows: np.ndarray
    strength: float
    chance_rate: float


class CellMatcher:
    """Matches rows that have the same rare value in any of `keys`."""

    query_count, min_copy_strength = 20_000, STRONG_MATCH

    def __init__(
        self, keys: Sequence[_Key], columns: Sequence[CellColumn], owners: np.ndarray, test_count: int
    ) -> None:
        self._keys, self._columns, self._owners, self.test_count = keys, columns, owners, test_count
        self.subject = "a rare value" if len(keys[0].names) == 1 else "a rare combination of values"
        self.prior_query_count = _estimate_prior_query_count(keys, len(owners)) if len(keys[0].names) == 1 else 0
        self.column_names = tuple(name for key in keys for name in key.names)

    def match_samples(self, parts: Parts, context: RunContext) -> Candidates:
        rows = np.arange(len(self._owners), len(self._keys[0].values))
        return self._match(rows, np.full(len(rows), -1))

    def match_pool_rows(self, rows: np.ndarray, context: RunContext) -> Candidates:
        return self._match(rows, self._owners[rows])

    def _match(self, queries: np.ndarray, excluded: np.ndarray) -> Candidates:
        rows, strengths = np.full((len(queries), CANDIDATE_COUNT), -1), np.zeros((len(queries), CANDIDATE_COUNT))
        for key in self._keys:
            entries = np.searchsorted(key.sorted_values, key.values[queries])[:, None] + np.arange(CANDIDATE_COUNT)
            key_rows = key.sorted_rows[entries.clip(max=len(key.sorted_rows) - 1)]
            is_match = (entries < len(key.sorted_rows)) & (key.values[key_rows] == key.values[queries, None])
            is_match &= self._owners[key_rows] != excluded[:, None]
            rows = np.hstack([rows, np.where(is_match, key_rows, -1)])
            strengths = np.hstack([strengths, key.strength * is_match])
            ranks = np.argsort(-strengths, axis=1, kind="stable")[:, :CANDIDATE_COUNT]
            rows, strengths = (np.take_along_axis(array, ranks, axis=1) for array in (rows, strengths))

        def describe(query: int, rank: int) -> Overlap:
            pair = queries[query], rows[query, rank]
            keys = [key for key in self._keys if key.values[pair[0]] == key.values[pair[1]] != 0]
            names = [name for key in keys for name in key.names]
            return Overlap(round(len(names) / len(self._columns), 3), columns=names)

        return Candidates(rows, strengths, describe)


def build_cell_matchers(pool: Pool, columns: Sequence[CellColumn]) -> list[CellMatcher]:
    """Build one matcher for all the identifying columns, and one for each identifying combination of other columns."""
    if len(columns) < 2:
        return []
    row_count = len(pool.order)
    contents = np.unique(_hash_columns(columns)[:row_count], return_inverse=True)[1]
    owners = pool.unit_of_row if pool.is_grouped else contents

    def build_key(key_columns: Sequence[CellColumn], chance_rate: float) -> _Key | None:
        if chance_rate > _MAX_CHANCE_RATE:
            return None
        values = _hash_columns(key_columns) * np.all([column.codes > 0 for column in key_columns], axis=0)
        rows = pool.order[np.sort(np.unique((values[:row_count] + owners.astype(np.uint64))[pool.order], True)[1])]
        rows = rows[np.argsort(values[rows], kind="stable")]
        counts = np.unique(values[rows], return_counts=True)[1]
        counts = counts.repeat(counts)
        is_rare = (counts <= CANDIDATE_COUNT) & (values[rows] > 0)
        if is_rare.sum() < max(_MIN_RARE_COUNT, _MIN_RARE_FRACTION * len(rows)):
            return None
        chance_rate = max(chance_rate, np.count_nonzero(is_rare & (counts > 1)) / is_rare.sum())
        # An identifier recurs if one person has several rows, which the leave-one-out rate accounts for.
        is_identifier = len(key_columns) == 1 and model_rates[key_columns[0].name] * row_count <= _STRONG_CHANCE_RATE
        if chance_rate > _MAX_CHANCE_RATE * (10 if is_identifier else 2):
            return None
        strength = STRONG_MATCH if is_identifier or chance_rate <= _STRONG_CHANCE_RATE / 10 else 1.0
        return _Key(
            tuple(column.name for column in key_columns),
            values,
            values[rows][is_rare],
            rows[is_rare],
            strength,
            chance_rate,
        )

    model_rates = {column.name: _estimate_collision_rate(column, row_count) for column in columns}
    identifiers = [key for column in columns if (key := build_key([column], model_rates[column.name] * row_count))]
    rates = {
        column.name: max(model_rates[column.name], _compute_collision_rate(column.codes[:row_count]))
        for column in columns
    }
    others = [
        column for column in columns if not column.is_id and all(key.names != (column.name,) for key in identifiers)
    ]
    others = sorted(others, key=lambda column: (rates[column.name], column.name))[:_MAX_COMBINED_COLUMNS]
    keys: list[_Key] = []
    for size in range(2, min(4, len(columns))):
        estimates = [
            (row_count * float(np.prod([rates[column.name] for column in subset])), subset)
            for subset in combinations(others, size)
            if not any(set(key.names) <= {column.name for column in subset} for key in keys)
        ]
        for chance_rate, subset in sorted(estimates, key=lambda estimate: estimate[0])[: 2 * _MAX_COMBINATIONS]:
            if len(keys) < _MAX_COMBINATIONS and (key := build_key(subset, chance_rate)):
                keys.append(key)
    return [
        *([CellMatcher(identifiers, columns, owners, 1)] if identifiers else []),
        *(CellMatcher([key], columns, owners, len(keys)) for key in keys),
    ]


def _estimate_prior_query_count(identifiers: Sequence[_Key], row_count: int) -> int:
    strong_keys = [key for key in identifiers if key.strength >= STRONG_MATCH]
    chance_rate = sum(max(key.chance_rate, _estimate_rate_from_samples(key, row_count)) for key in strong_keys)
    return int(1 / max(chance_rate, 1 / _MAX_PRIOR_QUERY_COUNT))


def _estimate_rate_from_samples(key: _Key, row_count: int) -> float:
    """Estimate the chance rate from repeats among the samples' new values, as of product codes from a short catalog."""
    real, samples = np.split(key.values, [row_count])
    return len(key.sorted_values) * _compute_collision_rate(samples[(samples > 0) & ~np.isin(samples, real)])


def _hash_columns(columns: Sequence[CellColumn]) -> np.ndarray:
    hashes = np.zeros(len(columns[0].codes), np.uint64)
    for column in columns:
        hashes = (hashes ^ hashes >> np.uint64(32) ^ column.codes.astype(np.uint64)) * _MULTIPLIER
    return hashes


def _compute_collision_rate(values: np.ndarray) -> float:
    """Compute the fraction of pairs of `values` that are equal."""
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1) / max(len(values) * (len(values) - 1), 1))


def _estimate_collision_rate(column: CellColumn, row_count: int) -> float:
    """Estimate the chance that two independent values are equal, from the size of the space that the values fill.

    Row numbers, regular timestamps and labels such as P0001 are unique, but fill their space: any generator repeats
    them. Counting repeats could not tell them from account numbers.
    """
    codes = np.unique(column.codes[:row_count])
    word_codes = codes[(codes > 0) & (codes <= len(column.words))]
    if 2 * len(word_codes) > len(codes):
        words = [column.words[code - 1] for code in word_codes[:: len(word_codes) // _MAX_INSPECTED_VALUES + 1]]
        if np.mean([bool(_CODE_CHARACTER.search(word)) for word in words]) < 0.8:
            # Names and categories come from a vocabulary that their letters do not reveal. Assume one unseen repeat.
            return 2 / len(word_codes) ** 2
        # Counters in text are aligned at the end, and an offset must not pass for variety.
        return max(_estimate_text_collision_rate(words), _estimate_text_collision_rate([word[::-1] for word in words]))
    numbers = np.unique(column.numbers[:row_count][np.isfinite(column.numbers[:row_count])])
    if len(numbers) < 2:
        return 1.0
    first_quartile, third_quartile = np.quantile(numbers, [0.25, 0.75])
    resolution = 2**-23 * max(abs(first_quartile), abs(third_quartile))  # fractions are compared as float32
    for decimals in range(7):
        scaled = numbers * 10**decimals
        if np.abs(scaled).max() < 2**53 and np.allclose(scaled, scaled.round(), rtol=2**-23 * (decimals > 0), atol=0):
            resolution = float(np.gcd.reduce(np.diff(scaled.round().astype(np.int64)))) / 10**decimals or resolution
            break
    return min(resolution / (2 * (third_quartile - first_quartile)), 1.0)


def _estimate_text_collision_rate(words: list[str]) -> float:
    """Multiply the collision rates of the characters at each position."""
    return float(
        np.prod(
            [
                sum(count**2 for count in Counter(characters).values()) / len(words) ** 2
                for characters in zip_longest(*(word[:32] for word in words))
            ]
        )
    )
