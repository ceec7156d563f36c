"""Copied spans of sequences, against difflib."""

from difflib import SequenceMatcher

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byrote
from benchmarks.partial_nulls import copy_spans, sample_tokens


def format_lines(sequences):
    return [" ".join(map(str, sequence)).translate(str.maketrans("0123456789", "abcdefghij")) for sequence in sequences]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(17, 40), st.integers(0, 23), st.integers(0, 23))
def test_the_span_is_the_longest_common_one(seed, length, source, target):
    train, samples = np.random.default_rng(seed).integers(1000, size=(2, 30, 64))
    samples[0, target : target + length] = train[9, source : source + length]
    start, train_start, size = SequenceMatcher(None, samples[0].tolist(), train[9].tolist()).find_longest_match()
    matches = byrote.CopyIndex(train, space="symbols").match(samples)
    assert matches.is_copy.tolist() == [True] + [False] * 29 and matches.train_item[0] == 9
    assert (matches.span[0], matches.train_span[0]) == ((start, start + size), (train_start, train_start + size))
    assert matches.copied_fraction[0] == pytest.approx(size / 64, abs=1e-3)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, format_lines, lambda rows: pd.DataFrame({"note": format_lines(rows), "ward": rows[:, 0] % 3})],
)
def test_ten_short_spans_among_boilerplate_are_copying(rng, convert):
    train, holdout, samples = np.split(sample_tokens(rng, 900, boilerplate_count=3), 3)
    assert byrote.audit(*map(convert, (train, samples, holdout))).near_copies == 0
    train[:10] = sample_tokens(rng, 10)
    result = byrote.audit(*map(convert, (train, copy_spans(train, samples, rng), holdout)))
    assert result.verdict == "copying" and np.flatnonzero(result.samples.is_copy).tolist() == list(range(10))


def test_padding_is_no_span(rng):
    train, samples = rng.integers(1, 1000, size=(2, 5, 64))
    train[:, 10:], samples[:, 10:] = 0, 0
    assert not byrote.CopyIndex(train, space="symbols").match(samples).is_copy.any()


def test_a_small_alphabet_needs_a_longer_span(rng):
    train, samples = rng.integers(2, size=(2, 300, 400))
    samples[0, 100:250] = train[4, :150]
    assert np.flatnonzero(byrote.CopyIndex(train).match(samples).is_copy).tolist() == [0]


def test_spans_of_both_sets_prevent_a_pass(rng):
    train, holdout, samples = np.split(sample_tokens(rng, 1500), 3)
    samples[:30, :30], samples[30:60, :30] = train[:30, 20:50], holdout[:30, 20:50]
    result = byrote.audit(train, samples, holdout)
    assert result.verdict == "inconclusive" and "share parts" in result.reason
