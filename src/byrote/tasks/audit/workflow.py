"""The audit of one set of samples against a precomputed null distribution."""

from typing import Any

import numpy as np

from byrote.copies.finder import CopySearch, search_whole_items
from byrote.copies.pairing import Pairing
from byrote.copies.rule import decide_copies
from byrote.copies.scores import CLOSE_THRESHOLD, COPY_THRESHOLD, compute_item_scores
from byrote.data.samples import EncodedSamples
from byrote.features.pool import HOLDOUT, TRAIN
from byrote.tasks.audit import bias_tests, guards
from byrote.tasks.audit.copy_rates import CopyRates
from byrote.tasks.audit.no_holdout import decide_without_holdout
from byrote.tasks.audit.null_distribution import NullDistribution
from byrote.tasks.audit.overlap import compute_histogram, compute_overlap_kl
from byrote.tasks.audit.partial_tests import run_partial_tests
from byrote.tasks.audit.planning import plan_sizes
from byrote.tasks.audit.results import AuditResult, Check
from byrote.tasks.audit.verdict import decide_verdict


def audit_samples(null_distribution: NullDistribution, generated: EncodedSamples, seed: int) -> AuditResult:
    """Audit encoded samples for whole copies and bias, in one space."""
    return compute_audit_result(
        null_distribution, CopySearch({"": search_whole_items(null_distribution, generated)}), seed
    )


def compute_audit_result(
    null_distribution: NullDistribution, search: CopySearch, seed: int, key: str = ""
) -> AuditResult:
    """Audit the search `search.whole[key]` and the partial searches. The ids in the result are row indices."""
    pool, pairing = null_distribution.pool, search.whole[key].pairing
    generated, neighbor_scores = pairing.generated, pairing.neighbor_scores
    rates = CopyRates(null_distribution, pairing)
    partial = run_partial_tests(search.partial, search.whole[""].pairing.neighbor_scores.scores < COPY_THRESHOLD)
    matches = decide_copies(search, COPY_THRESHOLD, {key: rates.find_proven_samples()}, partial.proven_strengths)
    partial_checks = [partial.test, partial.guard] * bool(search.partial)
    if len(pool.splits) > 1:
        rng = np.random.default_rng([seed, 2])
        result_fields = _compare_splits(null_distribution, pairing, rates, partial_checks, sum(matches.is_copy), rng)
    else:
        result_fields = decide_without_holdout(rates, partial_checks[:1], matches)
    sequence_length = None if pool.space.is_continuous else pool.index.width
    return AuditResult(
        n_train=pool.train_row_count,
        n_holdout=len(pool.fingerprints) - pool.train_row_count,
        n_generated=len(generated.rows),
        verbatim_train=int(np.count_nonzero(pairing.verbatim_rows[0] >= 0)),
        space=pool.space.name,
        space_description=pool.space.description,
        histogram=compute_histogram(neighbor_scores.train_distances, null_distribution.real_distances, sequence_length),
        mean_distance=float(neighbor_scores.neighbors.distances[:, 0].mean()),
        closest=pairing.find_closest_pairs(),
        verbatim=pairing.find_verbatim_matches(),
        near_copies=sum(matches.is_copy),
        samples=matches,
        **result_fields,
    )


def _compare_splits(
    null_distribution: NullDistribution,
    pairing: Pairing,
    rates: CopyRates,
    partial_checks: list[Check],
    copy_count: int,
    rng: np.random.Generator,
) -> dict[str, Any]:
    pool, neighbor_scores = null_distribution.pool, pairing.neighbor_scores
    item_scores, best_samples = compute_item_scores(pool, neighbor_scores)
    unit_scores = pool.compute_unit_minima(item_scores)
    share = bias_tests.compute_train_share(
        pool.distribute_to_units(neighbor_scores.neighbors.votes), pool.in_train, rng
    )
    repeat_test, repeat_guard = rates.test_repeats()
    tests = [
        *_run_exact_copy_tests(null_distribution, pairing.generated, unit_scores),
        rates.test_verbatim_rate("verbatim_rate"),
        rates.test_near_copy_rate("near_copy_rate"),
        repeat_test,
        *partial_checks[:1],
        bias_tests.run_share_test(share),
        bias_tests.run_tail_test(unit_scores, pool.in_train, rng),
    ]
    if pool.space.is_continuous:
        train_trial_count = len(neighbor_scores.scores) * pool.train_fraction
        tests.append(
            bias_tests.run_closeness_test(
                CLOSE_THRESHOLD, item_scores, pool.has_train, null_distribution.chance_scores, train_trial_count
            )
        )
    assumption_checks = [
        assumption.apply_strict_threshold(any(test.fired for test in tests))
        for assumption in null_distribution.assumption_checks
    ]
    # Duplicates in the real data explain a match only where values are coarse enough to coincide.
    chance_scores = null_distribution.loo_scores if rates.is_fine_grained else null_distribution.chance_scores
    checks = [
        *tests,
        *(assumption.check for assumption in assumption_checks),
        guards.check_bound_width(share),
        guards.check_verbatim_matches(pool, pairing.generated.fingerprints, rates),
        guards.check_near_copies(null_distribution, neighbor_scores, item_scores, chance_scores),
        repeat_guard,
        *partial_checks[1:],
        guards.check_holdout_copies(null_distribution, item_scores, chance_scores, len(neighbor_scores.scores)),
        guards.check_holdout_bias(share),
        guards.check_out_of_distribution(null_distribution, neighbor_scores),
        *([null_distribution.positive_control] if null_distribution.positive_control else []),
    ]
    required_sizes = plan_sizes(share, len(neighbor_scores.scores), pool.in_train, guards.MAX_EXCESS_BOUND)
    verdict, reason = decide_verdict(checks, assumption_checks, share, required_sizes, copy_count)
    kl, kl_floor = compute_overlap_kl(
        neighbor_scores.train_distances, null_distribution.real_distances, pool.space.is_continuous, rng
    )
    nearest_split_counts = np.bincount(neighbor_scores.neighbors.nearest_tags, minlength=4).tolist()
    return {
        "verdict": verdict,
        "reason": reason,
        "checks": checks,
        "train_share": share.observed,
        "expected_share": share.expected,
        "share_interval": share.interval,
        "effective_samples": share.effective_size,
        "excess": share.compute_excess(share.observed),
        "excess_upper_bound": share.excess_bound,
        "samples_needed": required_sizes.sample_count,
        "holdout_needed": required_sizes.holdout_count,
        "p_value": share.p_value,
        "closer_to_train": nearest_split_counts[TRAIN],
        "closer_to_holdout": nearest_split_counts[HOLDOUT],
        "tied": nearest_split_counts[TRAIN | HOLDOUT],
        "overlap_kl": kl,
        "overlap_kl_floor": kl_floor,
        "fewest_provable_copies": bias_tests.compute_min_provable_copies(pool.in_train),
        "verbatim_holdout": int(np.count_nonzero(pairing.verbatim_rows[1] >= 0)),
        "leaks": pairing.find_leak_pairs(bias_tests.find_leaked_units(unit_scores, pool.in_train), best_samples),
    }


def _run_exact_copy_tests(
    null_distribution: NullDistribution, generated: EncodedSamples, unit_scores: np.ndarray
) -> list[Check]:
    pool = null_distribution.pool
    is_matched = np.bincount(pool.unit_of_row, np.isin(pool.fingerprints, generated.fingerprints)) > 0
    # A reproduced image is a copy however its duplicates arose; a frequent table row need not be.
    counts_every_row = pool.merged_duplicates and pool.space.is_continuous
    weights = np.bincount(pool.unit_of_row) if counts_every_row else np.ones(len(is_matched), np.int64)
    return [
        bias_tests.run_copy_test("verbatim", "exactly match", is_matched, pool.in_train, weights),
        bias_tests.run_copy_test("near_copy", "nearly copy", unit_scores < COPY_THRESHOLD, pool.in_train, weights),
    ]
