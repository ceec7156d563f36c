"""Each statistic against an exact answer or a slow, obvious version."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist

import byrote
from byrote.stats import significance
from byrote.tasks.audit import bias_tests
from byrote.tasks.audit.overlap import compute_histogram, compute_overlap_kl


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0, 1))
def test_hypergeometric_tails_equal_scipys(n_train, n_holdout, fraction):
    draw_count = int(fraction * min(n_train + n_holdout, 200))
    expected = stats.hypergeom.sf(np.arange(draw_count + 1) - 1, n_train + n_holdout, n_train, draw_count)
    np.testing.assert_allclose(
        significance.compute_hypergeometric_tails(draw_count, n_train, n_holdout), expected, rtol=1e-7
    )


@given(st.integers(0, 50), st.integers(1, 50))
def test_wilson_interval_equals_scipys(hits, misses):
    expected = stats.binomtest(hits, hits + misses).proportion_ci(method="wilson")
    assert significance.compute_wilson_interval(hits / (hits + misses), hits + misses) == pytest.approx(
        tuple(expected), abs=1e-4
    )


def test_rate_p_is_the_conditional_binomial_test():
    assert significance.compute_rate_p(7, 100, 3, 400) == pytest.approx(
        stats.binomtest(7, 10, 0.2, alternative="greater").pvalue
    )
    assert significance.compute_rate_p(0, 100, 3, 400) == 1


def test_random_splits_keep_the_sizes_and_favor_no_unit(rng):
    in_train = np.arange(10) < 3
    all_splits = np.hstack(list(significance.generate_random_splits(10, in_train, rng)))
    assert all_splits.shape == (10, 999)
    assert (all_splits.sum(axis=0) == 3).all()
    assert all_splits.mean(axis=1) == pytest.approx(np.full(10, 0.3), abs=0.05)


def test_share_p_value_is_that_of_all_splits(rng):
    votes = np.array([9, 0, 4, 1, 0, 0, 3, 0.5, 0.5, 2, 0, 7])
    in_train = np.isin(np.arange(12), [0, 2, 3, 4, 9])
    expected = np.mean([votes[list(train_indices)].sum() >= 16 for train_indices in combinations(range(12), 5)])
    share = bias_tests.compute_train_share(votes, in_train, rng)
    assert share.observed == pytest.approx(16 / 27)
    assert share.p_value == pytest.approx(expected, abs=0.035)


def test_tail_p_value_is_that_of_all_orderings(rng):
    def compute_min_p(ranking):
        counts = [(depth, ranking[:depth].sum()) for depth in (1, 2, 3, 4, 6, 8)]
        p_values = [
            stats.hypergeom.sf(train_count - 1, 16, 6, depth)
            for depth, train_count in counts
            if train_count / 6 >= 2 * (depth - train_count) / 10
        ]
        return min(p_values, default=1)

    ranking = np.isin(np.arange(16), [0, 2, 3, 5, 9, 14])
    top_counts = {}  # only the top half matters, so its 256 patterns represent all orderings
    for train_indices in combinations(range(16), 6):
        top = tuple(index for index in train_indices if index < 8)
        top_counts[top] = top_counts.get(top, 0) + 1
    expected = (
        sum(
            count
            for top, count in top_counts.items()
            if compute_min_p(np.isin(np.arange(16), top)) <= compute_min_p(ranking) + 1e-12
        )
        / 8008
    )
    assert bias_tests.run_tail_test(np.linspace(0, 1, 16), ranking, rng).p_value == pytest.approx(expected, abs=0.02)


def test_copy_test_needs_both_significance_and_twice_the_rate():
    in_train, ones = np.arange(20_000) < 10_000, np.ones(20_000, int)

    def is_triggered(train_count, holdout_count):
        is_copied = np.isin(np.arange(20_000), np.r_[:train_count, 10_000 : 10_000 + holdout_count])
        return bias_tests.run_copy_test("verbatim", "match", is_copied, in_train, ones).fired

    assert [
        is_triggered(8, 0),
        is_triggered(7, 0),
        is_triggered(47, 50),
        is_triggered(1500, 1000),
        is_triggered(2000, 1000),
    ] == [1, 0, 0, 0, 1]
    assert bias_tests.compute_min_provable_copies(in_train) == 8
    assert bias_tests.compute_min_provable_copies(np.arange(4) < 2) is None


def test_leak_list_stops_at_the_deepest_cutoff_within_the_false_discovery_rate():
    # 25 training units, a decoy, 5 more (2/30 is under the limit), then decoys until no depth is.
    in_train = np.r_[np.ones(25), 0, np.ones(5), np.zeros(99), np.ones(70)].astype(bool)
    assert bias_tests.find_leaked_units(np.linspace(0, 0.9, 200), in_train).tolist() == [*range(25), *range(26, 31)]
    assert not len(bias_tests.find_leaked_units(np.ones(200), in_train))


def test_kl_of_mismatch_counts_is_the_formula(rng):
    kl, _ = compute_overlap_kl(np.repeat([0.0, 1, 2], [6, 3, 1]), np.repeat([1.0, 2], [10, 10]), False, rng)
    assert kl == pytest.approx(stats.entropy([6.5, 3.5, 1.5], [0.5, 10.5, 10.5]))


def test_kl_of_unbiased_distances_is_its_floor_and_copies_raise_it(rng):
    kls, floors = zip(*(compute_overlap_kl(*rng.gamma(9, size=(2, 800)), True, rng) for _ in range(60)), strict=True)
    assert np.mean(kls) == pytest.approx(np.mean(floors), rel=0.2)
    unbiased = rng.gamma(9, size=(2, 800))
    assert compute_overlap_kl(np.r_[np.zeros(80), unbiased[0]], unbiased[1], True, rng)[0] > 5 * np.mean(floors)


def test_overlap_is_the_fraction_of_equal_symbols():
    histogram = compute_histogram(np.array([0.0, 0, 2]), np.array([1.0, 2]), length=4)
    assert np.convolve(histogram.edges, [0.5, 0.5], "valid").tolist() == [0.5, 0.75, 1]
    assert (histogram.generated, histogram.real) == ([1, 0, 2], [1, 1, 0])


@given(st.integers(0, 10**6), st.integers(2, 4), st.booleans())
def test_votes_and_counts_equal_a_brute_force_audit(seed, alphabet, is_oversampled):
    rng = np.random.default_rng(seed)
    train, holdout, generated = (rng.integers(alphabet, size=(count, 7)) for count in (60, 35, 40))
    train = train.repeat(1 + 5 * is_oversampled, axis=0)
    result = byrote.audit(train, generated, holdout)
    # Duplicates that cluster in one split, by oversampling or by chance, are one unit there.
    is_merged = any(note.text.startswith("Duplicates cluster") for note in result.notes)
    assert len(result.notes) == is_merged >= is_oversampled
    train_units, holdout_units = (np.unique(split, axis=0) if is_merged else split for split in (train, holdout))
    pool = np.concatenate([train_units, holdout_units])
    items, item_of_row, sizes = np.unique(pool, axis=0, return_inverse=True, return_counts=True)
    distances = cdist(generated, items, "hamming")
    tied = distances == distances.min(axis=1, keepdims=True)
    votes = (tied / tied.sum(axis=1, keepdims=True)).sum(axis=0)
    to_train, to_holdout = (np.rint(7 * cdist(generated, split, "hamming").min(axis=1)) for split in (train, holdout))
    assert result.train_share == pytest.approx((votes / sizes)[item_of_row[: len(train_units)]].sum() / 40)
    assert result.expected_share == pytest.approx(len(train_units) / len(pool))
    assert (result.closer_to_train, result.closer_to_holdout, result.tied) == tuple(
        compare(to_train, to_holdout).sum() for compare in (np.less, np.greater, np.equal)
    )
    assert (result.verbatim_train, result.verbatim_holdout) == ((to_train == 0).sum(), (to_holdout == 0).sum())
    assert [pair.distance for pair in result.closest] == sorted(to_train)
    assert all((generated[pair.generated] != train[pair.train]).sum() == pair.distance for pair in result.closest)


def test_scores_equal_the_formula(rng):
    train, holdout, generated = rng.standard_normal((3, 80, 12)).astype(np.float32)
    nearest = np.sort(cdist(generated, np.concatenate([train, holdout])), axis=1)
    expected = cdist(generated, train).min(axis=1) / np.sqrt((nearest[:, 1:10] ** 2).mean(axis=1))
    closest = byrote.audit(train, generated, holdout).closest
    assert [pair.score for pair in closest] == pytest.approx([expected[pair.generated] for pair in closest], rel=1e-5)


@given(
    st.integers(0, 10**6), st.integers(1, 14), st.integers(0, 14), st.integers(1, 14), st.sampled_from([2, 50, None])
)
def test_tiny_sets_get_a_verdict_or_an_error_and_never_pass(seed, n_train, n_holdout, n_generated, alphabet):
    rng = np.random.default_rng(seed)
    train, holdout, generated = (
        rng.integers(alphabet, size=(count, 2)) if alphabet else rng.standard_normal((count, 2))
        for count in (n_train, n_holdout, n_generated)
    )
    try:
        result = byrote.audit(train, generated, holdout if n_holdout else None)
    except byrote.InputError:
        assert n_train < 3 or {*map(tuple, holdout)} <= {*map(tuple, train)}
    else:
        assert result.verdict != "no_bias_detected"
        assert np.isfinite([[pair.distance, pair.score] for pair in result.closest]).all()
