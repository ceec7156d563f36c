"""What a sweep must not recommend, and how it reports unusable or unproven checkpoints."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import byrote
from byrote.report import messages, render_report
from byrote.tasks.sweep.selection import AcceptanceCriteria


def write_run(directory, samples_by_step):
    (run := directory / "run").mkdir()
    for step, samples in samples_by_step.items():
        np.save(run / f"step-{step}.npy", samples)
    return run


@pytest.fixture
def sets(rng):
    """Train, holdout and unseen vectors, whose 12 features depend on each other."""
    return rng.standard_normal((3, 1500, 8)) @ rng.standard_normal((8, 12))


def get_statuses(result):
    return [checkpoint.standing for checkpoint in result.checkpoints]


def test_noise_fails_in_every_space(tmp_path, rng, sets, scenes):
    symbols = np.digitize(sets, [-2, 0, 2])
    cases = {
        "vectors": (sets, rng.normal(0, sets.std(), sets[0].shape)),
        "symbols": (symbols, rng.integers(4, size=symbols[0].shape)),
        "pixels": (np.split(scenes, 3), rng.integers(256, size=(100, 32, 32, 3), dtype=np.uint8)),
    }
    for name, ((train, holdout, unseen), noise) in cases.items():
        (tmp_path / name).mkdir()
        result = byrote.sweep(write_run(tmp_path / name, {1: noise, 2: unseen}), train, holdout, tolerance=0.9)
        noisy, unbiased = result.checkpoints
        assert (noisy.standing, "similar to noise" in noisy.why, unbiased.flaw) == ("fails", True, "")


def test_high_contrast_samples_are_not_classified_as_noise(tmp_path, sets):
    train, holdout, unseen = sets
    shuffled = np.random.default_rng(0).permuted(unseen, axis=0)
    high_contrast, noise = byrote.sweep(write_run(tmp_path, {1: 2.2 * unseen, 2: shuffled}), train, holdout).checkpoints
    assert high_contrast.audit.mean_distance > noise.audit.mean_distance
    assert (high_contrast.flaw, "similar to noise" in noise.flaw) == ("", True)


def test_noisy_copies_of_integer_signals_fail(tmp_path, rng):
    train, holdout, unseen = (100 * rng.standard_normal((3, 1500, 32)).cumsum(axis=2)).astype(np.int32)
    result = byrote.sweep(write_run(tmp_path, {1: unseen, 2: train + rng.integers(1, 9, train.shape)}), train, holdout)
    assert (get_statuses(result), result.checkpoints[1].verdict) == (["recommended", "fails"], "copying")


def test_an_unusable_step_is_skipped_at_any_position(tmp_path, scenes):
    for step in (1, 2, 3):
        (directory := tmp_path / f"step-{step}").mkdir()
        for index, pixels in enumerate(scenes[:20]):
            Image.fromarray(pixels).save(directory / f"{index}.png")
    for damaged in (tmp_path / "step-1/7.png", tmp_path / "step-3/7.png"):
        damaged.write_bytes(damaged.read_bytes()[:200])
    np.save(tmp_path / "step-4.npy", np.ones((20, 5)))
    result = byrote.sweep(tmp_path, scenes[:50], scenes[50:100])
    assert [(checkpoint.step, checkpoint.verdict) for checkpoint in result.checkpoints] == [(2, "copying")]
    assert [message.split(":")[0] for message in result.skipped] == ["step-1", "step-3", "step-4.npy"]


def test_natural_near_duplicates_disqualify_only_if_they_favor_train(tmp_path, rng):
    train, holdout, unseen = rng.standard_normal((3, 1500, 24))
    imbalanced = np.concatenate([unseen, rng.normal(train[:2], 0.1)])
    balanced = np.concatenate([imbalanced, rng.normal(holdout[:2], 0.25)])
    result = byrote.sweep(write_run(tmp_path, {1: imbalanced, 2: balanced}), train, holdout)
    assert get_statuses(result) == ["unproven", "recommended"]


def test_an_excess_fails_only_if_its_lower_bound_is_over_the_tolerance(tmp_path, sets):
    (checkpoint,) = byrote.sweep(write_run(tmp_path, {1: sets[2]}), *sets[:2]).checkpoints

    def decide_status(effective_samples):
        audit = replace(checkpoint.audit, train_share=0.6, excess=0.2, effective_samples=effective_samples)
        return AcceptanceCriteria(0.1, None, 1).decide_status(replace(checkpoint, audit=audit))[0]

    # The share must be over 0.55, which 0.6 is by 1.96 standard errors from 380 samples on.
    assert (decide_status(370), decide_status(390)) == ("unproven", "fails")


def test_the_summary_and_the_table_report_the_same_excess(tmp_path, sets, rng):
    train, holdout, unseen = sets
    samples = np.concatenate([unseen[:500], rng.normal(holdout[:40], 1.2)])
    result = byrote.sweep(write_run(tmp_path, {1: samples}), train, holdout, tolerance=0.05)
    cells = dict(zip(*messages.build_sweep_table(result), strict=True))
    assert cells["Excess"].startswith("-") and f"The excess is {cells['Excess']}," in result.reason


def test_without_a_recommendation_the_page_expands_the_closest_checkpoint(tmp_path, sets):
    train, holdout, unseen = sets
    result = byrote.sweep(write_run(tmp_path, {1: unseen[:60], 2: unseen[:300], 3: train}), train, holdout)
    assert get_statuses(result) == ["unproven", "unproven", "fails"]
    assert "The closest is step-2.npy" in result.reason
    assert re.findall(r"<details open><summary><bdi>(.*?)<", render_report(result)) == ["step-2.npy"]


def test_if_all_checkpoints_copy_the_page_expands_none(tmp_path, sets):
    result = byrote.sweep(write_run(tmp_path, {1: sets[0][:500], 2: sets[0]}), *sets[:2])
    assert "Copying was found in 2 of 2 checkpoints" in result.reason
    assert "<details open><summary><bdi>" not in render_report(result)
