"""Verdicts on memorizing and non-memorizing models, and regression tests for false negatives."""

import numpy as np
import pandas as pd
import pytest

import byrote

POSITIVE_VERDICTS = ("biased", "copying")
COPY_CHECK_NAMES = {"near_copy", "near_copy_rate", "repeated_copies", "few_near_copies", "few_repeated_copies"}


def sample_embeddings(rng, count):
    return rng.standard_normal((count, 24)) * np.linspace(1.5, 0.5, 24)


@pytest.fixture
def sets(rng):
    """The training set, unbiased samples and the holdout."""
    return sample_embeddings(rng, 1000), sample_embeddings(rng, 1000), sample_embeddings(rng, 1000)


def add_noise(rows, rng, noise=0.1):
    return rows + noise * rng.standard_normal(rows.shape)


def get_triggered_names(result):
    return {check.name for check in result.checks if check.fired}


def test_unbiased_samples_pass_with_a_bound(sets):
    result = byrote.audit(*sets)
    assert (result.verdict, result.leaks, result.verbatim) == ("no_bias_detected", [], [])
    assert result.excess < result.excess_upper_bound < 0.25
    assert f"{result.excess_upper_bound:.1%}" in result.reason


@pytest.mark.parametrize(("noise", "check_name"), [(0, "verbatim"), (0.1, "near_copy")])
def test_copies_are_detected_and_listed(sets, rng, noise, check_name):
    train, generated, holdout = sets
    generated[:30] = add_noise(train[500:530], rng, noise)
    result = byrote.audit(train, generated, holdout)
    assert result.verdict == "copying"
    assert check_name in get_triggered_names(result)
    assert {(pair.generated, pair.train) for pair in result.leaks[:30]} == {(row, 500 + row) for row in range(30)}
    assert len(result.leaks) < 45
    assert result.verbatim_train == (0 if noise else 30)


def test_samples_closer_to_train_without_copies_are_biased(sets, rng):
    train, _, holdout = sets
    result = byrote.audit(train, 0.6 * train + 0.8 * sample_embeddings(rng, 1000), holdout)
    assert result.verdict == "biased"
    assert result.share_interval[0] > 0.5


def test_the_order_of_rows_changes_nothing(sets, rng):
    first, second = byrote.audit(*sets), byrote.audit(*map(rng.permutation, sets))
    assert (first.checks, first.overlap_kl) == (second.checks, second.overlap_kl)


@pytest.mark.parametrize("seed", range(5))
class TestNoFalseNegative:
    @pytest.fixture
    def rng(self, seed):
        return np.random.default_rng(seed)

    @pytest.mark.parametrize("spread", [0, 0.02], ids=["duplicates", "near-duplicates"])
    @pytest.mark.parametrize("source_count", [10, 1])
    def test_duplicated_items_make_a_tenth_of_the_samples(self, sets, rng, spread, source_count):
        train, generated, holdout = sets
        originals = train[:source_count].copy()
        train[: 20 * source_count] = add_noise(originals.repeat(20, axis=0), rng, spread)
        assert not get_triggered_names(byrote.audit(train, generated, holdout)) & COPY_CHECK_NAMES
        generated[:100] = add_noise(originals.repeat(100 // source_count, axis=0), rng)
        result = byrote.audit(train, generated, holdout)
        assert result.verdict != "no_bias_detected"
        assert get_triggered_names(result) & COPY_CHECK_NAMES
        assert {pair.generated for pair in result.closest[:100]} == set(range(100))

    def test_duplicates_that_were_split_at_random(self, sets, rng):
        pool, generated = np.concatenate(sets[::2]), sets[1]
        originals = pool[:10].copy()
        pool[:200], generated[:100] = originals.repeat(20, axis=0), add_noise(originals.repeat(10, axis=0), rng)
        train, holdout = np.split(rng.permutation(pool), 2)
        assert byrote.audit(train, generated, holdout).verdict != "no_bias_detected"

    def test_thirty_copies_with_an_imbalanced_split(self, sets, rng):
        train, holdout = np.split(np.concatenate(sets[::2]), [1800])
        sets[1][:30] = add_noise(train[:30], rng)
        assert byrote.audit(train, sets[1], holdout).verdict == "copying"

    @pytest.mark.parametrize(
        ("source_count", "repeat_count", "noise"), [(3, 5, 0.1), (3, 5, 0), (1, 1, 0.1), (1, 1, 0)]
    )
    def test_a_few_items_copied(self, sets, rng, source_count, repeat_count, noise):
        train, generated, holdout = sets
        generated[: source_count * repeat_count] = add_noise(
            train[:source_count].repeat(repeat_count, axis=0), rng, noise
        )
        result = byrote.audit(train, generated, holdout)
        assert result.verdict != "no_bias_detected"
        assert {pair.train for pair in result.closest[: source_count * repeat_count]} == set(range(source_count))

    def test_near_duplicates_in_the_real_data_do_not_mask_a_clear_copy(self, sets, rng):
        train, generated, holdout = sets
        holdout[:5], generated[0] = add_noise(train[:5], rng, 0.01), add_noise(train[9], rng, 0.05)
        assert byrote.audit(train, generated, holdout).verdict != "no_bias_detected"

    def test_the_holdout_was_trained_on(self, sets, rng):
        train, generated, holdout = sets
        generated[:40] = add_noise(np.concatenate([train[:20], holdout[:20]]), rng)
        result = byrote.audit(train, generated, holdout)
        assert result.verdict != "no_bias_detected"
        assert "near_copies_of_both" in get_triggered_names(result)

    def test_train_and_holdout_swapped(self, sets, rng):
        train, _, holdout = sets
        result = byrote.audit(holdout, 0.6 * train + 0.8 * sample_embeddings(rng, 1000), train)
        assert (result.verdict, "leans_on_holdout" in get_triggered_names(result)) == ("inconclusive", True)

    def test_too_few_samples(self, sets):
        result = byrote.audit(sets[0], sets[1][:8], sets[2])
        assert result.verdict != "no_bias_detected"

    def test_too_few_groups(self, sets):
        assert byrote.audit(*sets, groups=np.arange(2000) // 500).verdict != "no_bias_detected"

    def test_copies_on_another_scale(self, sets):
        assert byrote.audit(sets[0], 255 * np.concatenate(sets[::2]), sets[2]).verdict == "inconclusive"

    def test_an_oversampled_training_set(self, sets, rng):
        train, _, holdout = sets
        result = byrote.audit(train.repeat(9, axis=0), 0.6 * train + 0.8 * sample_embeddings(rng, 1000), holdout)
        assert result.expected_share == 0.5
        assert result.verdict != "no_bias_detected"

    @pytest.mark.parametrize("changed_count", [0, 3])
    def test_one_long_sequence_copied(self, rng, changed_count):
        train, generated, holdout = rng.integers(6, size=(3, 500, 100))
        generated[0, changed_count:] = train[0, changed_count:]
        assert byrote.audit(train, generated, holdout).verdict != "no_bias_detected"

    def test_one_row_of_a_narrow_table_copied(self, rng):
        train, generated, holdout = (
            pd.DataFrame({"sex": rng.choice(["f", "m"], 900), "height": rng.random(900), "weight": rng.random(900)})
            for _ in range(3)
        )
        generated.iloc[0] = train.iloc[0]
        assert "verbatim_matches" in get_triggered_names(byrote.audit(train, generated, holdout, space="symbols"))

    def test_a_table_of_copies_of_both_sets(self, rng):
        train, holdout = rng.integers(6, size=(2, 500, 16))
        assert byrote.audit(train, np.concatenate([train, holdout]), holdout).verdict == "inconclusive"


def test_a_space_that_misses_positive_controls_is_inconclusive(rng):
    """These images differ only by faint color noise, which JPEG removes."""
    train, generated, holdout = rng.integers(127, 130, size=(3, 300, 16, 16, 3), dtype=np.uint8)
    result = byrote.audit(train, generated, holdout)
    assert (result.verdict, "planted_control" in get_triggered_names(result)) == ("inconclusive", True)


def test_chance_matches_of_frequent_rows_pass():
    verdicts, match_count = [], 0
    for seed in range(30):
        train, generated, holdout = np.random.default_rng(seed).geometric(0.55, size=(3, 1000, 8))
        result = byrote.audit(train, generated, holdout)
        verdicts.append(result.verdict)
        match_count += result.verbatim_train
    assert match_count > 30 * 100
    assert verdicts.count("no_bias_detected") >= 25
    assert "copying" not in verdicts


class TestAssumptionChecks:
    def test_a_holdout_processed_differently(self, sets, rng):
        train, generated, holdout = sets
        result = byrote.audit(train, generated, add_noise(holdout, rng, 0.5))
        assert {"share", "same_processing"} <= get_triggered_names(result)
        assert result.verdict == "inconclusive"

    def test_a_holdout_that_overlaps_train(self, sets):
        train, generated, holdout = sets
        holdout[:100] = train[:100]
        result = byrote.audit(train, generated, holdout)
        assert (result.verdict, "separate_sets" in get_triggered_names(result)) == ("inconclusive", True)

    def test_an_assumption_check_that_fails_by_chance_does_not_mask_a_large_excess(self):
        verdicts = []
        for seed in range(40):
            rng = np.random.default_rng(seed)
            train, holdout, noise = (sample_embeddings(rng, 300) for _ in range(3))
            result = byrote.audit(train, 0.8 * train + 0.6 * noise, holdout)
            if any(check.fired and check.kind == "premise" and check.p_value > 0.002 for check in result.checks):
                verdicts.append(result.verdict)
        assert verdicts
        assert set(verdicts) <= set(POSITIVE_VERDICTS)


class TestGroups:
    @pytest.fixture
    def patients(self, rng):
        """Six scans of each of 200 patients per split, with their ids."""
        splits = [add_noise(sample_embeddings(rng, 200).repeat(6, axis=0), rng, 0.5) for _ in range(2)]
        return *splits, np.split(np.arange(400).repeat(6), 2)

    def test_only_undeclared_groups_fail_an_assumption_check(self, patients, rng):
        train, holdout, ids = patients
        assert "well_mixed" in get_triggered_names(byrote.audit(train, sample_embeddings(rng, 500), holdout))
        assert "well_mixed" not in get_triggered_names(
            byrote.audit(train, sample_embeddings(rng, 500), holdout, groups=ids)
        )

    def test_an_unbiased_model_of_grouped_data_passes(self):
        verdicts = []
        for rng in map(np.random.default_rng, range(20)):
            train, holdout = (add_noise(sample_embeddings(rng, 200).repeat(6, axis=0), rng, 0.5) for _ in range(2))
            generated = add_noise(sample_embeddings(rng, 1000), rng, 0.5)
            verdicts.append(byrote.audit(train, generated, holdout, groups=np.arange(400).repeat(6)).verdict)
        assert verdicts.count("no_bias_detected") >= 17

    def test_copies_name_the_row_and_count_once_per_group(self, patients, rng):
        train, holdout, ids = patients
        generated = np.concatenate([add_noise(train[:120], rng, 0.01), sample_embeddings(rng, 500)])
        result = byrote.audit(train, generated, holdout, groups=ids)
        assert result.verdict == "copying"
        assert "20 training" in result.reason
        assert all(pair.generated == pair.train for pair in result.leaks[:20] + result.closest[:100])

    def test_a_row_that_many_groups_share_does_not_hide_its_copies(self, patients, rng):
        train, holdout, ids = patients
        train[:120:6] = train[0]
        generated = np.concatenate([add_noise(train[:1], rng), sample_embeddings(rng, 500)])
        assert byrote.audit(train, generated, holdout, groups=ids).verdict != "no_bias_detected"

    def test_a_group_in_both_splits_is_an_error(self, patients):
        train, holdout, ids = patients
        with pytest.raises(byrote.InputError, match="group '0' is also in train"):
            byrote.audit(train, train, holdout, groups=(ids[0], ids[0]))


class TestWithoutHoldout:
    def test_three_training_images_are_enough_to_detect_a_copy(self, scenes, rng):
        generated = scenes[3:40].copy()
        assert byrote.audit(scenes[:3], generated).verdict == "inconclusive"
        generated[5] = add_noise(scenes[1, :, ::-1], rng, 3).clip(0, 255)
        result = byrote.audit(scenes[:3], generated)
        assert (result.verdict, result.closest[0].generated, result.closest[0].train) == ("copying", 5, 1)
        assert (result.train_share, result.p_value, sum(result.histogram.real)) == (None, None, 3)

    def test_vectors(self, sets):
        train, generated, _ = sets
        assert byrote.audit(train, generated).verdict == "inconclusive"
        generated[0] = train[0].astype(np.float16)
        assert byrote.audit(train, generated).verdict == "copying"

    def test_chance_proximity_in_low_dimensions_is_not_copying(self, rng):
        assert byrote.audit(*rng.random((2, 2000, 2))).verdict == "inconclusive"

    def test_chance_matches_of_short_sequences_are_inconclusive(self, rng):
        result = byrote.audit(*rng.integers(3, size=(2, 200, 4)))
        assert (result.verdict, result.verbatim_train > 0) == ("inconclusive", True)
