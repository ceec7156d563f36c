"""Vector encoding of tables in which binning would hide a copy with slight noise."""

import numpy as np

from byrote.data.arrays import MAX_ABSOLUTE_VALUE
from byrote.features.columns import BIN_COUNT, MatchedTables
from byrote.features.tokens import MAX_ALPHABET_SIZE

_MAX_STD_RATIO = 10  # columns whose standard deviations differ by a larger factor have different units
_WORD_DIMENSIONS = 32


def is_mostly_measurements(matched: MatchedTables) -> bool:
    """Check whether three of the columns, or half of them, contain non-integers that rarely repeat."""
    real_numbers = np.concatenate(matched.numbers[:-1])
    measurement_count = sum(
        _is_measurement(column[np.isfinite(column)], len(real_numbers)) for column in real_numbers.T
    )
    return measurement_count >= min(3, real_numbers.shape[1] / 2)


def may_hide_noisy_copies(matched: MatchedTables) -> bool:
    """Check whether one numeric column nearly identifies a row, or half of the columns could be magnitudes."""
    real_numbers = np.concatenate(matched.numbers[:-1])
    distinct_counts = np.array([len(np.unique(column[np.isfinite(column)])) for column in real_numbers.T])
    has_magnitudes = distinct_counts > MAX_ALPHABET_SIZE
    return bool((has_magnitudes & (distinct_counts >= 0.9 * len(real_numbers))).any() or has_magnitudes.mean() >= 0.5)


def _is_measurement(numbers: np.ndarray, row_count: int) -> bool:
    if not (numbers % 1).any():
        return False
    value_counts = np.unique(numbers, return_counts=True)[1]
    return len(value_counts) > min(row_count / 2, BIN_COUNT) and int(value_counts.max()) <= max(row_count / 10, 2)


def convert_to_vectors(matched: MatchedTables) -> tuple[list[np.ndarray], bool]:
    """Encode each table's rows as vectors, and return whether the columns were standardized.

    Columns that all have the same unit, as in embeddings, are left unchanged. After standardization, two random numbers
    of a column differ by √2 (root mean square), and so do any two of its words.
    """
    end_rows = np.cumsum([len(numbers) for numbers in matched.numbers])
    numbers, values = np.concatenate(matched.numbers), np.concatenate(matched.values)
    is_number = np.abs(numbers) < MAX_ABSOLUTE_VALUE
    real_numbers = np.ma.array(np.where(is_number, numbers, 0), mask=~is_number)[: end_rows[-2]]
    means, stds = real_numbers.mean(axis=0).filled(0), real_numbers.std(axis=0).filled(0)
    if is_number.all() and stds.max() <= _MAX_STD_RATIO * stds.min(where=stds > 0, initial=np.inf):
        return matched.numbers, False
    scaled = (np.where(is_number, numbers, means) - means) / np.where(stds > 0, stds, 1)
    blocks = [scaled[:, is_number.any(axis=0)].clip(-1e6, 1e6).astype(np.float32)]
    for column in np.flatnonzero(~is_number.all(axis=0)):
        words, word_indices = np.unique(np.where(is_number[:, column], -1, values[:, column]), return_inverse=True)
        blocks.append(_make_word_vectors(len(words))[word_indices])
    return np.split(np.hstack(blocks), end_rows[:-1]), True


def _make_word_vectors(word_count: int) -> np.ndarray:
    """Make orthogonal unit vectors or, for many words, random unit vectors, which are nearly orthogonal."""
    if word_count <= _WORD_DIMENSIONS:
        return np.eye(word_count, dtype=np.float32)
    vectors = np.random.default_rng(0).standard_normal((word_count, _WORD_DIMENSIONS), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
