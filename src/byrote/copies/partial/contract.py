"""What a matcher of partial copies provides. No matcher knows which rows are training rows."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from byrote.features.parts import Parts
from byrote.features.previews import Overlap
from byrote.runtime.context import RunContext

CANDIDATE_COUNT = 4
STRONG_MATCH = 2.0  # a strength that chance agreement does not reach


class Candidates(NamedTuple):
    """The best pool rows for each query, strongest first. A strength of 1 is the least that counts as a match."""

    rows: np.ndarray  # (queries, CANDIDATE_COUNT); -1 where there is none
    strengths: np.ndarray  # (queries, CANDIDATE_COUNT)
    describe: Callable[[int, int], Overlap]  # of a query and a rank


class PartMatcher(Protocol):
    subject: str  # what is matched, for a sentence; it has no text from the user's data
    column_names: tuple[str, ...]
    query_count: int  # leave-one-out queries that are affordable
    min_copy_strength: float  # of a match that is a copy without the evidence of other samples
    test_count: int  # matchers of this kind, which share one significance level
    prior_query_count: int  # unseen real items that are assumed to have no strong match, if no pool item has one

    def match_samples(self, parts: Parts, context: RunContext) -> Candidates: ...

    def match_pool_rows(self, rows: np.ndarray, context: RunContext) -> Candidates:
        """Match pool rows against the pool without their own duplicates and group."""
