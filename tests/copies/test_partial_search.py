"""Thresholds and scores of partial matches, on given strengths."""

from types import SimpleNamespace

import numpy as np
import pytest

from byrote.copies.partial.contract import Candidates
from byrote.copies.partial.search import PartialSearch


def make_search(rows, strengths, chance_strengths=(0,)):
    """Rows from 10 on are the holdout's."""
    candidates = Candidates(np.array([rows]), np.array([strengths], float), None)
    pool, matcher = SimpleNamespace(train_row_count=10), SimpleNamespace(min_copy_strength=1)
    return PartialSearch(pool, matcher, candidates, lambda: np.array(chance_strengths, float))


@pytest.mark.parametrize(
    ("rows", "strengths", "nearest_row", "expected_rank", "expected_score"),
    [
        ([3, 4], [3, 2], 9, 0, 1 / 9),
        ([3, 4], [3, 2], 4, 1, 1 / 9),  # another version of the same item, which is closer as a whole
        ([3, 4], [3, 1.2], 4, 0, 1 / 9),
        ([3, 12], [3, 1.5], 9, 0, 2 / 9),
        ([12, 3], [2.1, 2], 9, 1, 1),
    ],
)
def test_the_training_match_and_its_score(rows, strengths, nearest_row, expected_rank, expected_score):
    ranks, scores = make_search(rows, strengths).score_training_matches(1, np.array([nearest_row]))
    assert (ranks[0], scores[0]) == (expected_rank, pytest.approx(expected_score))


@pytest.mark.parametrize(("chance_strengths", "expected"), [([0] * 9 + [3], 1), ([0.8] * 10, 1.44), ([2] * 10, 2.2)])
def test_the_copy_threshold_follows_the_leave_one_out_matches(chance_strengths, expected):
    assert make_search([3], [3], chance_strengths).copy_threshold == pytest.approx(expected)
