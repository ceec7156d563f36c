"""Copies that are tested against the real data's leave-one-out matches: no holdout, a small one, repeated items."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_iris

import byrote
from benchmarks import no_holdout


def make_records(rng, row_count, column_count=12):
    return pd.DataFrame(rng.integers(8, size=(row_count, column_count))).add_prefix("column_")


def get_check(result, name):
    return next(check for check in result.checks if check.name == name)


@pytest.mark.parametrize(
    ("train_count", "copy_count", "sample_count", "holdout_count"),
    [(5, 5, 5, 0), (20, 6, 100, 0), (300, 10, 3000, 0), (3000, 15, 500, 0), (3000, 15, 500, 20), (100, 10, 500, 5)],
)
def test_verbatim_rows_are_copying_at_any_size(rng, train_count, copy_count, sample_count, holdout_count):
    train, unseen, holdout = (make_records(rng, count) for count in (train_count, sample_count, holdout_count))
    holdout = holdout if holdout_count else None
    result = byrote.audit(train, pd.concat([train[:copy_count], unseen[copy_count:]]), holdout)
    assert (result.verdict, result.verbatim_train) == ("copying", copy_count)
    assert byrote.audit(train, unseen, holdout).verdict == "inconclusive"


def test_the_verbatim_p_value_is_the_good_turing_binomial_test(rng):
    rows = make_records(rng, 1400).to_numpy()
    train = np.concatenate([rows[:980], rows[:20]])  # 20 rows occur twice
    samples = np.concatenate([rows[:5], rows[100:275], rows[1000:1320]])  # 175 of these 500 equal a singleton
    expected = stats.binomtest(175, 175 + 20, 3 * 500 / (3 * 500 + 1000 / 2), alternative="greater").pvalue
    assert get_check(byrote.audit(train, samples), "verbatim").p_value == pytest.approx(expected)


def test_frequent_rows_do_not_hide_copies_of_rare_ones(rng):
    def sample_rows(count):
        return np.where(
            rng.random((count, 1)) < 0.7, rng.integers(2, size=(count, 1)), rng.integers(8, size=(count, 10))
        )

    train, samples = sample_rows(1000), sample_rows(1000)
    assert byrote.audit(train, samples).verdict == "inconclusive"
    samples[:60] = train[:60]
    assert byrote.audit(train, samples).verdict == "copying"


def test_oversampling_does_not_inflate_the_chance_rate(rng):
    train, unseen = make_records(rng, 200), make_records(rng, 400)
    assert byrote.audit(pd.concat([train] * 4), pd.concat([train[:40], unseen])).verdict == "copying"


@pytest.mark.parametrize(("width", "noise"), [(2, 1e-4), (8, 0.03), (48, 0.15)])
def test_noisy_vector_copies_are_counted_and_named_in_the_reason(rng, width, noise):
    train, samples = rng.standard_normal((2, 600, width))
    samples[:80] = rng.normal(train[:80], noise)
    result = byrote.audit(train, samples)
    assert (result.verdict, result.near_copies >= 80) == ("copying", True)
    assert f"{result.near_copies} of 600 samples" in result.reason


def test_noisy_copies_of_duplicated_items_are_copying(rng):
    train, samples = rng.standard_normal((2, 500, 24))
    train[:200] = train[:10].repeat(20, axis=0)
    samples[:10] = rng.normal(train[:200:20], 0.05)
    assert byrote.audit(train, samples).verdict == "copying"


@pytest.mark.parametrize("copy_count", [10, 100])
def test_a_duplicate_among_a_few_training_images_does_not_mask_copies_of_another(scenes, copy_count):
    train, samples = scenes[[0, 0, 1, 2, 3, 4]], scenes[100:200].copy()
    assert byrote.audit(train, samples).verdict == "inconclusive"
    samples[:copy_count] = scenes[1]
    assert byrote.audit(train, samples).verdict == "copying"


def test_a_duplicate_among_a_few_training_rows_does_not_mask_copies_of_all(rng):
    train = make_records(rng, 12).iloc[[0, *range(12)]]
    assert byrote.audit(train, train.sample(200, replace=True, random_state=0)).verdict == "copying"


def test_chance_matches_are_reported_with_their_expected_count(rng):
    result = byrote.audit(*rng.integers(4, size=(2, 2000, 6)))
    expected = 2000 * (1 - (1 - 4.0**-6) ** 2000)
    assert (result.verdict, result.near_copies) == ("inconclusive", pytest.approx(expected, rel=0.1))
    reported_count = float(result.reason.split("would give about ")[1].split(". ")[0].replace(",", ""))
    assert reported_count == pytest.approx(expected, rel=0.1)


def test_no_split_of_iris_is_copying():
    halves = [np.split(np.random.default_rng(seed).permutation(load_iris().data), 2) for seed in range(12)]
    results = [byrote.audit(*pair) for pair in halves]
    assert {result.verdict for result in results} == {"inconclusive"}
    assert any(result.verbatim_train for result in results)


def test_the_false_positive_rate_on_synthetic_nulls_is_at_most_five_percent():
    nulls = [
        null for name, null in no_holdout.list_nulls(True).items() if name.startswith(("Vectors", "The same", "Sent"))
    ]
    is_positive = [
        no_holdout.is_flagged(*null, sizes, seed)
        for null in nulls
        for sizes in [(10, 100), (300, 300)]
        for seed in range(6)
    ]
    assert len(is_positive) == 96 and np.mean(is_positive) <= 0.05


def test_frequent_items_that_occur_once_in_train_are_not_copying():
    def sample_rows(rng, count):
        rows = rng.standard_normal((count, 32))
        return rng.permutation(np.where(rng.random((count, 1)) < 0.1, rows[rng.integers(20, size=count)], rows))

    sizes = [(30, 300), (100, 1000), (300, 1000)]
    assert (
        np.mean(
            [
                no_holdout.is_flagged(sample_rows, no_holdout.apply_identity, set_sizes, seed)
                for set_sizes in sizes
                for seed in range(20)
            ]
        )
        <= 0.05
    )


def test_rounded_data_with_chance_matches_in_both_splits_passes(rng):
    result = byrote.audit(*rng.standard_normal((3, 1500, 3)).round(1))
    assert (result.verdict, min(result.verbatim_train, result.verbatim_holdout) > 20) == ("no_bias_detected", True)


class TestRepeatedItems:
    @pytest.fixture
    def sets(self, rng):
        return [make_records(rng, 1500) for _ in range(3)]

    @pytest.mark.parametrize("has_holdout", [False, True])
    def test_two_training_rows_that_recur_are_copying(self, sets, has_holdout):
        train, unseen, holdout = sets
        result = byrote.audit(train, pd.concat([train[:2]] * 40 + [unseen]), holdout if has_holdout else None)
        assert (result.verdict, "80 samples are copies of only 2" in result.reason) == ("copying", True)

    def test_one_repeated_row_among_close_neighbors_is_inconclusive(self, rng):
        train, unseen, holdout = (make_records(rng, 1500, column_count=5) for _ in range(3))
        row = train[~train.duplicated(keep=False)].merge(holdout, how="left_anti")[:1]
        assert byrote.audit(train, unseen, holdout).verdict == "no_bias_detected"
        result = byrote.audit(train, pd.concat([row] * 30 + [unseen]), holdout)
        assert (result.verdict, "30 samples are copies of only 1" in result.reason) == ("inconclusive", True)

    def test_mode_collapse_onto_unseen_rows_is_not_copying(self, sets):
        train, unseen, holdout = sets
        result = byrote.audit(train, pd.concat([unseen[:2]] * 40 + [unseen]), holdout)
        assert result.verdict == "no_bias_detected"


@pytest.mark.parametrize(("train_noise", "holdout_noise"), [(0, 0), (0.1, 0.25)])
def test_natural_duplicates_in_both_splits_balance_each_other(rng, train_noise, holdout_noise):
    train, samples, holdout = rng.standard_normal((3, 1000, 24))
    samples[:2] = rng.normal(train[:2], train_noise)
    assert byrote.audit(train, samples, holdout).verdict == "inconclusive"
    samples[2:4] = rng.normal(holdout[:2], holdout_noise)
    assert byrote.audit(train, samples, holdout).verdict == "no_bias_detected"


def test_a_wide_bound_is_reported_with_a_sufficient_holdout_size():
    upper_bounds = []
    for rng in map(np.random.default_rng, range(10)):
        train, samples, holdout = (rng.standard_normal((count, 16)) for count in (900, 200, 100))
        result = byrote.audit(train, samples, holdout)
        if not result.reason.startswith("No test found"):
            continue
        assert f"at most {result.excess_upper_bound:.1%}" in result.reason
        assert f"a holdout of about {result.holdout_needed:,}" in result.reason
        upper_bounds.append(
            byrote.audit(train, samples, rng.standard_normal((result.holdout_needed, 16))).excess_upper_bound
        )
    assert len(upper_bounds) >= 8 and np.mean(np.array(upper_bounds) <= 0.25) >= 0.7


def test_a_wide_bound_from_few_samples_is_reported_with_a_sufficient_sample_count(rng):
    train, samples, holdout = rng.standard_normal((3, 2000, 16))
    result = byrote.audit(train, samples[:30], holdout)
    assert (result.verdict, f"about {result.samples_needed:,} samples" in result.reason) == ("inconclusive", True)
    larger_result = byrote.audit(train, samples[: result.samples_needed], holdout)
    assert (larger_result.verdict, larger_result.samples_needed) == ("no_bias_detected", None)
