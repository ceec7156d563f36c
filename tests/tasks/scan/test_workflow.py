"""Scans and calibrations."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

import byrote
from byrote.geometry import Calibration, Curvature, Magnitude
from byrote.lab.geometry_lab import GeometryLab
from byrote.lab.settings import GeometrySettings
from byrote.tasks.scan.results import UNFLAGGED_CAVEAT
from tests import tiny_pipelines
from tests.mixtures import Mixture, make_prompts
from tests.tiny_pipelines import SHORT_PROMPTS

BENIGN_PROMPTS = make_prompts("wide", 199)
MIXED_PROMPTS = make_prompts("copy", 5) + make_prompts("other", 20)


@pytest.fixture
def model():
    return Mixture(32)


def test_memorized_prompts_are_flagged_and_false_positive_rate_is_bounded(model):
    labels = [True] * 50 + [False] * 4_000
    result = byrote.scan(
        model, make_prompts("copy", 50) + make_prompts("other", 4_000), make_prompts("wide", 999), labels=labels
    )
    flags = np.array([row.flagged for row in result.prompts])
    assert flags[:50].all() and 0.003 < flags[50:].mean() < result.rate_bound < 0.02
    assert all(row.flagged == (row.p_value <= 0.01) for row in result.prompts)
    assert result.accuracy.auc > 0.999 and (result.accuracy.n_memorized, result.accuracy.n_benign) == (50, 4_000)


def test_scores_are_independent_of_prompt_order_and_batch_size(model):
    expected = byrote.scan(model, MIXED_PROMPTS, BENIGN_PROMPTS).prompts
    reversed_rows = byrote.scan(model, MIXED_PROMPTS[::-1], BENIGN_PROMPTS, batch_size=3).prompts[::-1]
    scanner = byrote.Scanner(model, BENIGN_PROMPTS)
    with ThreadPoolExecutor(4) as pool:
        unbatched_rows = list(pool.map(scanner.score, MIXED_PROMPTS))
    for rows in (reversed_rows, unbatched_rows):
        assert [row.score for row in rows] == pytest.approx([row.score for row in expected], abs=1e-4)
        assert [(row.prompt, row.p_value) for row in rows] == [(row.prompt, row.p_value) for row in expected]


def test_stream_buffers_one_batch(model):
    consumed = []
    prompts = (consumed.append(index) or f"other {index}" for index in range(10**9))
    assert next(byrote.Scanner(model, BENIGN_PROMPTS, batch_size=8).stream(prompts)).prompt == "other 0"
    assert len(consumed) == 8


def test_interrupted_scan_resumes(model, tmp_path):
    prompts = make_prompts("other", 400)
    model.batch_size = 8

    def interrupt_scan(stage, done, total):
        if stage == "Scanning" and done > 350:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        byrote.scan(model, prompts, BENIGN_PROMPTS, progress=interrupt_scan, out=tmp_path)
    model.forward_count = 0
    result = byrote.scan(model, prompts, BENIGN_PROMPTS, out=tmp_path)
    assert 5 * 48 <= model.forward_count < 5 * 52
    assert result.prompts == byrote.scan(model, prompts, BENIGN_PROMPTS).prompts


def test_score_cache_is_invalidated_when_model_changes_but_its_hash_does_not(tmp_path):
    byrote.scan(Mixture(32), MIXED_PROMPTS, BENIGN_PROMPTS, out=tmp_path)
    rerun = byrote.scan(Mixture(32, difference_scale=0.5), MIXED_PROMPTS, BENIGN_PROMPTS, out=tmp_path, overwrite=True)
    assert rerun.prompts == byrote.scan(Mixture(32, difference_scale=0.5), MIXED_PROMPTS, BENIGN_PROMPTS).prompts


def test_calibration_restores_its_detector_and_rejects_mismatches(model, tmp_path):
    result = byrote.scan(model, MIXED_PROMPTS, BENIGN_PROMPTS, detector="Curvature, pairs=3", seed=4, out=tmp_path)
    assert byrote.scan(model, MIXED_PROMPTS, calibration=tmp_path).prompts == result.prompts
    assert result.prompts[0].error > 0 and result.forwards_per_prompt >= 6
    for candidate_model, options in [
        (model, {"detector": Curvature()}),
        (model, {"seed": 0}),
        (Mixture(16), {}),
        (Mixture(32, difference_scale=-1), {}),
    ]:
        with pytest.raises(byrote.StaleCalibrationError):
            byrote.Scanner(candidate_model, calibration=tmp_path / "calibration.json", **options)


def test_calibration_is_specific_to_weights_lora_scale_and_resolution():
    pipeline = tiny_pipelines.build_pipeline("sd")
    pipeline.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    scanner = byrote.Scanner(pipeline, SHORT_PROMPTS, rate=0.1, detector="magnitude")
    original_row = scanner.score("a")
    with pytest.raises(byrote.StaleCalibrationError, match="resolution"):
        byrote.Scanner(pipeline, calibration=scanner.calibration, rate=0.1, resolution=32)
    pipeline.set_adapters("default", 0.5)
    with pytest.raises(byrote.StaleCalibrationError, match="changed"):
        scanner.score("a")
    pipeline.set_adapters("default", 1.0)
    rank = sum(score >= original_row.score for score in scanner.calibration.scores)
    assert scanner.score("a") == replace(original_row, p_value=(1 + rank) / (1 + len(SHORT_PROMPTS)))
    pipeline.text_encoder.get_input_embeddings().weight.data[-1] += 1
    with pytest.raises(byrote.StaleCalibrationError, match="another model"):
        byrote.Scanner(pipeline, calibration=scanner.calibration, rate=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"benign": BENIGN_PROMPTS[:98]}, "98 distinct.*at least 99"),
        ({"benign": BENIGN_PROMPTS[:3] * 100}, "3 distinct"),
        ({"rate": 5}, "rate must be.*got 5"),
        ({"detector": lambda field: torch.ones(field.count)}, "constant"),
        ({"detector": lambda field: torch.full((field.count,), torch.nan)}, "NaN or infinite"),
        ({"detector": lambda field: torch.rand(field.count)}, "different scores"),
        ({"detector": lambda field: 1.0}, "one score for each"),
        ({"detector": "curvy"}, "no detector"),
        ({"detector": "magnitude,size=2"}, "level=1.0,draws=1"),
        ({"detector": Magnitude(level=500)}, "fraction of the schedule"),
        ({"labels": [True]}, "1 labels"),
        ({"pictures": 2}, "cannot decode"),
    ],
)
def test_invalid_scan_options_are_rejected(model, options, message):
    with pytest.raises(byrote.InputError, match=message):
        byrote.scan(model, MIXED_PROMPTS, **{"benign": BENIGN_PROMPTS} | options)


@pytest.mark.parametrize("name", ["rollout", "rigidity", "magnitude", "curvature"])
def test_model_that_ignores_its_prompts_is_rejected(name):
    with pytest.raises(byrote.InputError, match="constant"):
        byrote.scan(Mixture(difference_scale=0), MIXED_PROMPTS, BENIGN_PROMPTS, detector=name)


def test_unconditional_model_is_rejected():
    with pytest.raises(byrote.MissingCapabilityError):
        byrote.scan(tiny_pipelines.build_pipeline("ddpm"), MIXED_PROMPTS)


def test_custom_detector_is_imported_by_name_but_never_from_a_calibration(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_detector.py").write_text(
        "def compute_std(field):\n    return field.bound(field.start(), 30).std(1)\n"
    )
    result = byrote.scan(model, MIXED_PROMPTS, BENIGN_PROMPTS, detector="my_detector:compute_std")
    assert (result.detector, result.forwards_per_prompt) == ("my_detector:compute_std", 1)
    with pytest.raises(byrote.InputError, match="Pass it as --detector"):
        byrote.Scanner(model, calibration=result.calibration)


@pytest.mark.parametrize(("family", "limit"), [("sd", 75), ("pixart", 119)])
def test_truncation_is_reported_at_the_exact_token_limit(family, limit):
    pipeline = tiny_pipelines.build_pipeline(family)
    scanner = byrote.Scanner(pipeline, SHORT_PROMPTS, rate=0.1, detector="magnitude")
    space_token_count = family == "pixart"
    at_limit, over_limit, other_over_limit = (
        scanner.score("a" * (limit - space_token_count) + suffix) for suffix in ("", "ab", "ac")
    )
    assert not at_limit.truncated and over_limit.truncated and over_limit.score == other_over_limit.score
    assert scanner.score("a" * (limit - space_token_count) + "b").truncated
    assert scanner.score("a" * (limit - space_token_count - 1) + "b").score != at_limit.score


def test_every_output_includes_the_caveat_and_escapes_prompts(model, tmp_path):
    unsafe_prompts = ["=cmd|' /C calc'!A0", "<script>alert(1)</script>", 'a "b",\nc']
    result = byrote.scan(model, unsafe_prompts, BENIGN_PROMPTS, out=tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert UNFLAGGED_CAVEAT in html and "<script>" not in html and "&lt;script&gt;" in html
    assert UNFLAGGED_CAVEAT == json.loads((tmp_path / "result.json").read_text())["caveat"] in repr(result)
    with (tmp_path / "scores.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prompt"] for row in rows] == [f"'{unsafe_prompts[0]}", *unsafe_prompts[1:]]
    assert all("not cleared" in row["status"] for row in rows) and "not cleared" in repr(result.prompts[0])
    assert byrote.read_result(tmp_path) == result and Calibration.read(tmp_path) == result.calibration


def test_report_states_the_assumption_of_bundled_prompts(model, tmp_path):
    result = byrote.scan(model, MIXED_PROMPTS, out=tmp_path)
    assert result.calibration.bundled and result.n_flagged >= 5
    assert "assumes" in (tmp_path / "report.html").read_text()


def test_rate_bound_covers_the_rate_of_a_single_calibration(model, rng):
    calibration = byrote.Scanner(model, BENIGN_PROMPTS).calibration
    rates = [1 - replace(calibration, scores=rng.random(199).tolist()).compute_threshold(0.05) for _ in range(2_000)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.002)
    assert np.quantile(rates, 0.95) == pytest.approx(calibration.compute_rate_bound(0.05), abs=0.004)


def test_geometry_lab_reproduces_known_properties_of_mixtures(tmp_path):
    settings = GeometrySettings(n_curves=10, most_forwards=8)
    lab = GeometryLab(Mixture(32), make_prompts("copy", 30), make_prompts("wide", 260), settings, 0, None)
    prompts = [text for part in lab.splits for text in part.memorized + part.benign]
    assert len(prompts) == len(set(prompts)) == 290
    byrote.save_result(result := lab.run(tmp_path, lambda *_: None), tmp_path)
    auc_by_detector = {trial.detector: trial.accuracy.auc for trial in result.trials}
    # At the first step only the mean affects the score, and it has the same distribution for both labels.
    assert auc_by_detector["magnitude, as published"] < 0.8 < 0.99 < auc_by_detector["curvature, tuned"]
    assert result.zero_boundary.memorized[-1] == 1
    assert [cost for cost, _ in result.auc_by_cost["magnitude"]] == [1, 2, 4, 8]
    assert byrote.read_result(tmp_path) == result


def test_class_conditional_model_requires_benign_prompts():
    with pytest.raises(byrote.InputError, match="Pass --benign"):
        byrote.scan(tiny_pipelines.build_pipeline("dit"), ["fox"])


def test_list_labels_are_parsed_like_file_labels(model):
    rows = byrote.scan(model, MIXED_PROMPTS[:4], BENIGN_PROMPTS, labels=[1.0, float("nan"), "0", np.False_]).prompts
    assert [row.memorized for row in rows] == [True, None, False, False]


def test_weights_that_are_not_loaded_are_rejected():
    pipeline = tiny_pipelines.build_pipeline("sd")
    pipeline.unet.mid_block.to("meta")
    with pytest.raises(byrote.InputError, match="offloaded"):
        byrote.scan(pipeline, MIXED_PROMPTS)
