"""A quick seeded version of benchmarks/simulation.py."""

from collections import defaultdict

import numpy as np
import pytest

from benchmarks import scenarios
from benchmarks.simulation import TUNING_IMAGE_COUNT, audit_searched, generate_null_trials, select_rows
from byrote.copies.scores import score_neighbors
from byrote.data.samples import EncodedSamples
from byrote.runtime.context import NO_CONTEXT
from byrote.tasks.audit.results import POSITIVE_VERDICTS
from byrote.tasks.audit.workflow import audit_samples


def sample_pool_and_unseen(fashion, seed):
    rng = np.random.default_rng(seed)
    return *np.split(rng.choice(fashion[TUNING_IMAGE_COUNT:], 1100, replace=False), [800]), rng


def test_non_memorizing_generators_give_few_false_positives(fashion):
    verdicts = defaultdict(list)
    for seed in range(6):
        for train, holdout, sample_sets in generate_null_trials(*sample_pool_and_unseen(fashion, seed)):
            null_distribution, encoded = scenarios.prepare_audit(train, holdout, list(sample_sets.values()), seed)
            for name, rows in zip(sample_sets, encoded, strict=True):
                verdicts[name].append(audit_samples(null_distribution, rows, seed).verdict)
    is_positive = np.isin(list(verdicts.values()), POSITIVE_VERDICTS)
    assert is_positive.mean() <= 0.1
    assert is_positive.sum(axis=1).max() <= 2
    assert verdicts["fair"].count("no_bias_detected") >= 4


@pytest.mark.parametrize("kind", ["exact", "noisy", "shifted", "mirrored"])
@pytest.mark.parametrize("train_count", [400, 720], ids=["50/50", "90/10"])
def test_injected_copies_are_detected(fashion, kind, train_count):
    verdicts = []
    for seed in range(3):
        pool, samples, rng = sample_pool_and_unseen(fashion, seed)
        samples[:40] = scenarios.COPY_TRANSFORMS[kind](pool[:40], rng)
        null_distribution, (rows,) = scenarios.prepare_audit(pool[:train_count], pool[train_count:], [samples], seed)
        verdicts.append(audit_samples(null_distribution, rows, seed).verdict)
    assert "no_bias_detected" not in verdicts
    assert np.isin(verdicts, POSITIVE_VERDICTS).sum() >= 2


def test_subsetting_neighbor_scores_equals_a_full_audit(fashion):
    pool, samples, _ = sample_pool_and_unseen(fashion, 0)
    null_distribution, (rows,) = scenarios.prepare_audit(pool[:400], pool[400:], [samples], 0)
    subset_rows = np.arange(0, 300, 2)
    subset_samples = EncodedSamples(rows.rows[subset_rows], rows.fingerprints[subset_rows])
    neighbor_scores = score_neighbors(
        null_distribution.pool, rows.rows, NO_CONTEXT, "", median_fifth_distance=null_distribution.fifth_distance
    )
    assert audit_searched(
        null_distribution, subset_samples, select_rows(neighbor_scores, subset_rows), 0
    ) == audit_samples(null_distribution, subset_samples, 0)
