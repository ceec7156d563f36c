"""What an audit knows before it sees samples: the chance scores, and whether its assumptions hold."""

from dataclasses import dataclass

import numpy as np

from byrote.copies.chance import ChanceScores
from byrote.tasks.audit.assumptions import AssumptionCheck, check_assumptions, run_positive_control
from byrote.tasks.audit.results import Check


@dataclass(frozen=True)
class NullDistribution(ChanceScores):
    assumption_checks: list[AssumptionCheck]
    positive_control: Check | None


def build_null_distribution(chance: ChanceScores, seed: int) -> NullDistribution:
    pool, checks, positive_control = chance.pool, [], None
    if len(pool.splits) > 1:
        query_rows = pool.order[: len(chance.neighbor_ids)]
        checks = check_assumptions(pool, query_rows, chance.neighbor_ids, np.random.default_rng([seed, 1]))
        positive_control = run_positive_control(pool)
    return NullDistribution(**vars(chance), assumption_checks=checks, positive_control=positive_control)
