"""The sweep and the monitor, on models with a known memorization rate."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn

import byrote
from byrote.diffusion import NetworkDenoiser, Schedule
from byrote.lab import Grammar, Memorizer
from byrote.tasks.sweep.membership import evaluate_attack
from byrote.tasks.sweep.model_evaluation import ModelEvaluator
from byrote.tasks.sweep.selection import AcceptanceCriteria

SCHEDULE, WIDTH = Schedule.linear(20, 0.002, 0.6), 12
TRAIN, HOLDOUT = np.random.default_rng(1).standard_normal((2, 400, WIDTH)).astype(np.float32)
HOLDOUT = np.concatenate([HOLDOUT, np.random.default_rng(2).standard_normal((800, WIDTH), np.float32)])


def build_mixture(copy_rate=0.0, variance=1.0, blur=0.0):
    """Build the exact denoiser of a Gaussian mixture.

    With probability `copy_rate` a sample is a training row plus `blur` noise, and otherwise N(0, `variance`).
    """
    centers = torch.tensor(np.vstack([TRAIN, np.zeros(WIDTH)]), dtype=torch.float32)
    variances = torch.tensor([blur**2] * len(TRAIN) + [variance])
    log_priors = torch.tensor([copy_rate / len(TRAIN)] * len(TRAIN) + [1 - copy_rate]).log()

    def network(z, t):
        alpha, sigma = SCHEDULE.at(t, z)
        noisy_variances = alpha**2 * variances + sigma**2
        squared_distances = (z**2).sum(1, True) - 2 * alpha * z @ centers.T + alpha**2 * (centers**2).sum(1)
        weights = (log_priors - squared_distances / (2 * noisy_variances) - WIDTH / 2 * noisy_variances.log()).softmax(
            1
        )
        return (weights * sigma**2 / noisy_variances) @ centers + (weights * alpha * variances / noisy_variances).sum(
            1, True
        ) * z

    return NetworkDenoiser(network, SCHEDULE, (WIDTH,), "sample")


def build_run():
    """Build a run whose test loss is lowest at step 40, where 5% of the samples are copies."""
    return {
        10: build_mixture(variance=2),
        20: build_mixture(variance=1.3),
        40: build_mixture(0.05),
        80: build_mixture(0.9, blur=0.4),
        160: build_mixture(1),
    }


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch of samples."""
    counts, draw = [], ModelEvaluator.generate_samples
    monkeypatch.setattr(
        ModelEvaluator, "generate_samples", lambda self, *args: counts.append(len(args[-1])) or draw(self, *args)
    )
    return counts


@pytest.fixture(scope="module")
def sweep_result():
    return byrote.sweep(build_run(), TRAIN, HOLDOUT)


def test_the_lowest_loss_is_rejected_when_it_copies(sweep_result, tmp_path):
    assert (sweep_result.recommended_step, sweep_result.test_loss_min_step, sweep_result.bias_onset_step) == (
        20,
        40,
        40,
    )
    assert [checkpoint.standing for checkpoint in sweep_result.checkpoints] == [
        "not_confirmed",
        "recommended",
        "fails",
        "fails",
        "fails",
    ]
    _, recommended, lowest_loss, _, last = sweep_result.checkpoints
    assert sweep_result.test_loss_cost == recommended.test_loss - lowest_loss.test_loss > 0
    assert recommended.audit.excess_upper_bound < recommended.excess_bound < 0.1
    assert [checkpoint.audit.n_generated for checkpoint in sweep_result.checkpoints] == [250, 1000, 250, 250, 250]
    assert (lowest_loss.verdict, last.train_share) == ("copying", 1)
    assert (recommended.membership_auc, last.membership_auc) == (
        pytest.approx(0.5, abs=0.06),
        pytest.approx(1, abs=0.01),
    )
    byrote.save_result(sweep_result, tmp_path)
    assert byrote.read_result(tmp_path) == sweep_result
    keys = json.loads((tmp_path / "result.json").read_text())["checkpoints"][0].keys()
    assert keys >= {"step", "train_loss", "test_loss", "overlap_kl", "train_share", "verdict"}


def test_screening_noise_is_shared_and_confirmation_noise_is_independent():
    result = byrote.sweep({1: build_mixture(), 2: build_mixture()}, TRAIN, HOLDOUT, samples=500, first_look=500)
    confirmed, other = result.checkpoints
    assert (confirmed.test_loss, confirmed.overlap_kl) == (other.test_loss, other.overlap_kl)
    assert not {pair.distance for pair in confirmed.audit.closest} & {pair.distance for pair in other.audit.closest}


@given(st.integers(1, 500), st.integers(1, 500), st.floats(5, 5000), st.floats(0.01, 1))
def test_more_checkpoints_or_fewer_samples_only_widen_the_bound(
    sweep_result, checkpoint_count, extra_count, size, fraction
):
    audit = replace(sweep_result.checkpoints[1].audit, effective_samples=size)
    bound = AcceptanceCriteria(0.1, 1000, checkpoint_count).compute_excess_bound(audit)
    assert AcceptanceCriteria(0.1, 1000, checkpoint_count + extra_count).compute_excess_bound(audit) >= bound
    assert (
        AcceptanceCriteria(0.1, 1000, checkpoint_count).compute_excess_bound(
            replace(audit, effective_samples=size * fraction)
        )
        >= bound
    )


def test_insufficient_evidence_passes_nothing_and_reports_the_required_samples():
    few_samples = byrote.sweep({1: build_mixture()}, TRAIN, HOLDOUT, samples=200, tolerance=0.5)
    assert (few_samples.recommended_step, "--samples 500" in few_samples.reason) == (None, True)
    small_holdout = byrote.sweep({1: build_mixture()}, TRAIN, HOLDOUT[:30], samples=1000)
    assert (small_holdout.recommended_step, small_holdout.checkpoints[0].standing) == (None, "unproven")


def test_a_model_with_an_excess_at_the_tolerance_is_not_recommended():
    results = [byrote.sweep({1: build_mixture(0.3, blur=0.55)}, TRAIN, HOLDOUT, seed=seed) for seed in range(4)]
    assert np.mean([result.checkpoints[0].audit.excess for result in results]) > 0.1
    assert {result.recommended_step for result in results} == {None}


def test_the_tolerance_allows_a_uniform_shift_but_no_approximate_copies(sweep_result):
    def decide_status(leak_count):
        recommended = sweep_result.checkpoints[1]
        checks = [replace(check, fired=check.name in ("share", "tail")) for check in recommended.audit.checks]
        audit = replace(recommended.audit, checks=checks, leaks=recommended.audit.closest[:leak_count])
        return AcceptanceCriteria(0.1, 1000, 5).decide_status(replace(recommended, audit=audit))[0]

    assert (decide_status(0), decide_status(10)) == ("qualifies", "fails")
    approximate = byrote.sweep({1: build_mixture(0.04, blur=0.3)}, TRAIN, HOLDOUT, tolerance=0.3).checkpoints[0]
    assert (approximate.standing, approximate.excess_bound < 0.3) == ("fails", True)


def test_a_failed_assumption_check_passes_nothing_but_still_reports_copying(batch_sizes):
    result = byrote.sweep(build_run(), TRAIN, HOLDOUT * 1.3)
    assert (result.recommended_step, batch_sizes) == (None, [250] * 5)
    assert [checkpoint.standing for checkpoint in result.checkpoints[:2]] == ["unproven", "unproven"]
    assert (result.checkpoints[-1].verdict, result.checkpoints[-1].standing) == ("copying", "fails")
    assert "Copying was found" in result.reason
    assert "not a valid baseline" in result.reason
    assert result.checkpoints[-1].membership_auc > 0.99
    with pytest.raises(byrote.InputError, match="not a valid baseline"):
        byrote.Monitor(build_mixture(), TRAIN, HOLDOUT * 1.3)


def test_an_interrupted_sweep_resumes_and_a_longer_run_evaluates_only_new_checkpoints(
    sweep_result, tmp_path, batch_sizes
):
    def interrupt(stage, done, total):
        if stage.startswith("Confirming"):
            raise KeyboardInterrupt

    shorter_run = {step: model for step, model in build_run().items() if step < 160}
    with pytest.raises(KeyboardInterrupt):
        byrote.sweep(shorter_run, TRAIN, HOLDOUT, out=tmp_path, progress=interrupt)
    byrote.sweep(shorter_run, TRAIN, HOLDOUT, out=tmp_path)
    assert sum(batch_sizes) == 4 * 250 + 1000
    assert byrote.sweep(build_run(), TRAIN, HOLDOUT, out=tmp_path) == sweep_result
    assert sum(batch_sizes) == 5 * 250 + 1000
    for other in ({**shorter_run, 20: build_mixture()}, {7: build_mixture()}):
        with pytest.raises(byrote.InputError, match="different run"):
            byrote.sweep(other, TRAIN, HOLDOUT, out=tmp_path)


def test_a_diverged_or_misconfigured_checkpoint_is_never_recommended():
    diverged = NetworkDenoiser(lambda z, t: z * torch.nan, SCHEDULE, (WIDTH,), "sample")
    result = byrote.sweep({1: build_mixture(), 2: diverged}, TRAIN, HOLDOUT)
    assert ([checkpoint.step for checkpoint in result.checkpoints], "diverged" in result.skipped[0]) == ([1], True)
    wrong_shape = NetworkDenoiser(lambda z, t: z @ torch.eye(3), SCHEDULE, (WIDTH,), "sample")
    assert "cannot be run" in byrote.sweep({1: wrong_shape, 2: build_mixture()}, TRAIN, HOLDOUT).skipped[0]
    wrong_objective = NetworkDenoiser(build_mixture().network, SCHEDULE, (WIDTH,), "noise")
    assert "--prediction-type" in byrote.sweep({1: wrong_objective}, TRAIN, HOLDOUT).reason


def test_the_items_at_risk_are_those_that_were_memorized():
    unlearned = np.random.default_rng(3).standard_normal((800, WIDTH), np.float32)
    result = byrote.sweep(
        {1: build_mixture(variance=4), 8: build_mixture(0.5)},
        np.vstack([TRAIN, unlearned]),
        HOLDOUT,
        loss_items=1200,
        samples=10,
    )
    assert (result.at_risk_step, max(risk.train for risk in result.at_risk) < len(TRAIN)) == (8, True)


@given(st.integers(0, 999), st.booleans())
def test_the_attack_equals_scikit_learns(seed, grouped):
    rng = np.random.default_rng(seed)
    groups = rng.integers(500, size=900) if grouped else np.arange(900)
    in_train = groups % 3 == 0
    scores = np.round(rng.standard_normal(900) + in_train, 1) * 10
    units = pd.DataFrame({"member": in_train, "score": scores}).groupby(groups).mean()
    fpr, tpr, _ = roc_curve(units.member, units.score, drop_intermediate=False)
    expected = roc_auc_score(units.member, units.score), tpr[fpr <= 0.01][-1]
    assert evaluate_attack(scores, in_train, groups if grouped else None) == pytest.approx(expected)


def test_conditions_come_from_both_splits_and_coverage_is_reported():
    def network(z, t, row):  # copies the item that it is conditioned on, if that is a training item
        in_train = row < len(TRAIN)
        return torch.where(
            in_train[:, None] & is_copying, torch.tensor(TRAIN)[row * in_train], build_mixture().network(z, t)
        )

    rows = torch.arange(len(TRAIN) + len(HOLDOUT))
    conditions = {"row": rows[: len(TRAIN)]}, {"row": rows[len(TRAIN) :]}
    run, is_copying = {1: NetworkDenoiser(network, SCHEDULE, (WIDTH,), "sample")}, False
    partial_result, full_result = (
        byrote.sweep(run, TRAIN, HOLDOUT, conditions=conditions, samples=n) for n in (800, 1600)
    )
    assert (partial_result.caption_coverage, full_result.caption_coverage) == (pytest.approx(0.5, abs=0.06), 1)
    assert ("--samples 1600 covers" in partial_result.reason, "cover" in full_result.reason) == (True, False)
    is_copying = True
    copied = byrote.sweep(run, TRAIN, HOLDOUT, conditions=conditions, first_look=1600).checkpoints[0].audit
    assert (copied.verdict, copied.verbatim_train) == ("copying", len(TRAIN))


@pytest.fixture
def sample_files(tmp_path, rng):
    grammar = Grammar.random(depth=5)
    train, holdout, unbiased = (grammar.sample(count, rng) for count in (2000, 2000, 4000))
    (tmp_path / "run").mkdir()
    corrupted = np.where(
        rng.random(unbiased.shape) < 0.2, rng.integers(6, size=unbiased.shape, dtype=np.uint8), unbiased
    )
    sets = {
        "step-5": corrupted,
        "Step_50": unbiased,
        "seed1-step500": Memorizer(train, 6, 4).sample_directly(2000, rng),
    }
    for name, values in {
        "train": train,
        "holdout": holdout,
        **{f"run/{name}": samples for name, samples in sets.items()},
    }.items():
        np.save(tmp_path / f"{name}.npy", values)
    return tmp_path


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager before Python 3.15")
def test_the_command_sweeps_files_of_samples_without_torch(sample_files):
    (sample_files / "run/notes-2.txt").write_text("")
    (sample_files / "run/step-1.npy").write_bytes((sample_files / "train.npy").read_bytes()[:500])
    program = (
        "import atexit, sys, byrote.cli; atexit.register(lambda: print('torch' in sys.modules)); byrote.cli.main()"
    )
    arguments = "sweep", "run", "--train", "train.npy", "--holdout", "holdout.npy", "--fail-on", "copying"
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=sample_files, capture_output=True, text=True
    )
    result = byrote.read_result(sample_files / "byrote-sweep")
    assert (process.returncode, process.stdout.split()[-1]) == (1, "False")
    assert [checkpoint.step for checkpoint in result.checkpoints] == [5, 50, 500]
    assert (result.recommended_step, result.overlap_kl_min_step, result.test_loss_min_step) == (50, 50, None)
    assert all(
        expected_text in process.stdout for expected_text in ("Recommended: Step_50.npy", "step-1.npy", "notes-2.txt")
    )


def test_invalid_runs_raise_input_errors(sample_files):
    shutil.copy(sample_files / "train.npy", sample_files / "run/step-005.npy")
    for run, options, expected_text in (
        (sample_files / "run", {}, "both have step 5"),
        (sample_files / "absent", {}, "is not a directory"),
        (sample_files, {}, "contains no checkpoints"),
        ({1: TRAIN}, {}, "steps to Denoisers"),
        ({1: build_mixture()}, {"tolerance": 10}, "between 0 and 1"),
        ({1: build_mixture()}, {"prompt": "a fox"}, "not conditioned on text"),
        ({1: Memorizer(np.zeros((3, 5), int), 2)}, {}, "rows of 5 symbols"),
    ):
        with pytest.raises(byrote.InputError, match=expected_text):
            byrote.sweep(run, TRAIN, HOLDOUT, **options)


def test_a_lab_run_provides_its_own_data(tmp_path):
    sizes = {"n_train": 100, "n_holdout": 100, "n_samples": 20, "n_fair": 100, "layers": 1, "steps": 20, "points": 2}
    (run,) = byrote.lab.grammar(checkpoints=tmp_path, runs=1, first_step=2, **sizes).runs
    first, last = byrote.sweep(tmp_path, samples=50).checkpoints
    assert (first.step, last.step, last.audit.n_holdout, last.test_loss < first.test_loss) == (2, 20, 100, True)
    shutil.copytree(tmp_path / run.folder, tmp_path / "run-z")
    with pytest.raises(byrote.InputError, match=run.folder):
        byrote.sweep(tmp_path)


class TrainingNetwork(nn.Module):
    """Delegates to the model of `build_run` at `step`, and adds dropout in training mode."""

    def __init__(self):
        super().__init__()
        self.drop, self.frozen, self.models, self.step = nn.Dropout(0.5), nn.Dropout().eval(), build_run(), 10

    def forward(self, z, t):
        return self.frozen(self.drop(self.models[self.step].network(z, t))) + 0 * torch.rand(())


def test_the_monitor_agrees_with_the_sweep_and_has_no_side_effects(sweep_result, tmp_path):
    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def build_monitor(**options):
        denoiser = NetworkDenoiser(lambda z, t: network(z, t), SCHEDULE, (WIDTH,), "sample")
        return byrote.Monitor(denoiser, TRAIN, HOLDOUT, out=tmp_path, **options)

    network, initial_states, stop_flags = TrainingNetwork(), get_rng_states(), []
    monitor = build_monitor()
    for network.step in (10, 20, 40):
        metrics = monitor.check(network.step)
        stop_flags.append(monitor.should_stop)
    assert (stop_flags, monitor.recommended_step) == ([False, False, True], 20)
    assert {type(value) for value in metrics.values()} == {float}
    assert (metrics["byrote/test_loss"], metrics["byrote/copying"]) == (sweep_result.checkpoints[2].test_loss, 1)
    assert (get_rng_states(), network.training, network.drop.training, network.frozen.training) == (
        initial_states,
        True,
        True,
        False,
    )
    with pytest.raises(byrote.InputError, match="resume=True"):
        build_monitor()
    resumed = build_monitor(resume=True)
    for network.step in (40, 80, 160):
        resumed.check(network.step)
    assert byrote.read_result(tmp_path).checkpoints[1:] == sweep_result.checkpoints[1:]


def test_the_monitor_stops_after_two_checks_with_a_worse_loss():
    network = TrainingNetwork()
    monitor, stop_flags = byrote.Monitor(NetworkDenoiser(network, SCHEDULE, (WIDTH,), "sample"), TRAIN, HOLDOUT), []
    for step, network.step in enumerate((20, 10, 10)):
        monitor.check(step)
        stop_flags.append(monitor.should_stop)
    assert stop_flags == [False, False, True]


def test_without_a_holdout_approximate_copies_are_counted_too():
    unbiased, approximate = byrote.sweep({1: build_mixture(), 2: build_mixture(0.5, blur=0.1)}, TRAIN).checkpoints
    assert (unbiased.near_copy_rate, approximate.near_copy_rate) == (0, pytest.approx(0.5, abs=0.15))
