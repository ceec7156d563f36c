"""Confirmation by generation, on the CIFAR-10 testbed, and the exclusion of memorized prompts from a calibration."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import byrote
from benchmarks.testbeds import DIRECTORIES, load_testbed
from byrote.copies.repeats import RepeatedImages
from byrote.geometry import Calibration
from byrote.lab.testbed.copies import make_frame_mask
from byrote.tasks.scan.decontamination import find_memorized_prompts
from tests.mixtures import Mixture, make_prompts

TUNING = byrote.Testbed(DIRECTORIES["cifar10"]).prompts("tuning")


def select_prompts(query, count):
    return TUNING.query(query).prompt.tolist()[:count]


def test_the_cifar10_testbed_is_small_and_has_every_behavior_in_disjoint_splits():
    table = byrote.Testbed(DIRECTORIES["cifar10"]).prompts()
    assert sum(file.stat().st_size for file in DIRECTORIES["cifar10"].rglob("*.*")) < 15e6 and table.prompt.is_unique
    assert table.query("part == 'test'").behavior.value_counts().min() >= 40
    assert "benign" not in set(table.query("kind in ('duplicated', 'template', 'mixed')").label)


def test_a_scan_excludes_memorized_benign_prompts_and_confirms_each_kind(run, tmp_path):
    contaminants = select_prompts("kind == 'duplicated' and rows >= 32", 3)
    prompts = [*select_prompts("kind == 'duplicated' and rows == 16", 2), *select_prompts("behavior == 'template'", 2)]
    (tmp_path / "benign.txt").write_text("\n".join(select_prompts("kind == 'unseen'", 96) + contaminants))
    (tmp_path / "p.txt").write_text("\n".join([*prompts, *select_prompts("kind == 'unseen'", 1)]))
    status, stdout, _ = run(
        "scan", str(DIRECTORIES["cifar10"]), "p.txt", "--benign", "benign.txt", "--confirm", "--fail-on", "confirmed"
    )
    result = byrote.read_result("byrote-scan")
    assert status == 1 and "2 verbatim, 2 template" in " ".join(stdout.split())
    calibration = result.calibration
    assert (
        set(contaminants) <= set(calibration.excluded) and 95 <= len(calibration.scores) == 99 - calibration.n_excluded
    )
    with (tmp_path / "byrote-scan/scores.csv").open() as file:
        assert [row["confirmation"] for row in csv.DictReader(file)] == ["verbatim"] * 2 + ["template"] * 2 + [""]
    assert all(evidence.region for evidence in result.evidence) and len(result.evidence) == 4
    assert byrote.Scanner(load_testbed("cifar10")[0], calibration="byrote-scan").score(prompts[0]).flagged


def test_a_template_is_not_served_after_mitigation():
    model, _ = load_testbed("cifar10")
    prompts = select_prompts("behavior == 'template'", 2)
    result = byrote.mitigate(model, prompts, select_prompts("kind == 'unseen'", 99), explain=False, samples=4)
    assert result.verified and all(entry.deleted_words for entry in result.prompts)
    served = {"encoder_hidden_states": result.pipeline_kwargs["prompt_embeds"]}
    first, second, after = (
        model.generate_as_served(condition, [item] * 2, 0, model.serving)
        for condition, item in (
            (model.encode_text(prompts)[0], 500),
            (model.encode_text(prompts)[0], 501),
            (served, 501),
        )
    )
    for row, region in enumerate(TUNING.set_index("prompt").region[prompts]):
        frame = make_frame_mask(region)
        assert (after - first)[row][:, frame].norm() > 2 * (second - first)[row][:, frame].norm()


def test_a_shifted_template_is_matched_and_a_fixed_one_is_located(scenes):
    frame = make_frame_mask(0)
    composites = np.where(frame[..., None], scenes[0], scenes[1:12])
    repeats = RepeatedImages(composites[:8], scenes[100:116])
    assert repeats.confirmation == "template" and (repeats.region & frame).sum() / (repeats.region | frame).sum() > 0.85
    assert (
        repeats.match_images(np.roll(composites[8:, :, ::-1], 1, 1)).all()
        and not repeats.match_images(scenes[20:30]).any()
    )
    assert RepeatedImages(scenes[20:28], scenes[100:116]).confirmation == "not confirmed"
    assert RepeatedImages(scenes[[0, 1, 2, 0, 3, 4, 5, 6]], scenes[100:116]).confirmation == "verbatim"


@pytest.mark.parametrize(("outlier_count", "checked_count"), [(0, 0), (5, 5), (30, 20)])
def test_only_outliers_are_confirmed_and_at_most_a_tenth_is_excluded(outlier_count, checked_count):
    scores = [*range(1_000 + outlier_count, 1_000, -1), *np.linspace(1, 0, 200 - outlier_count)]
    checked = []

    def confirm(prompts):
        checked.extend(prompts)
        return ["not confirmed" if prompt == 1 else "verbatim" for prompt in prompts]

    assert find_memorized_prompts(dict(enumerate(scores)), confirm) == [n for n in range(checked_count) if n != 1]
    assert checked == list(range(checked_count))


@pytest.mark.parametrize("detector", ["anisotropy", "sharpness,draws=2"])
def test_a_calibration_of_a_changed_detector_opens_and_is_refused_with_the_reason(detector, tmp_path):
    current = byrote.Scanner(Mixture(), make_prompts("wide", 99), detector=detector).calibration
    assert byrote.Scanner(Mixture(), calibration=current).calibration is current
    settings = {key: value for key, value in current.settings.items() if key != "detector_revision"}
    replace(current, settings=settings).save(tmp_path / "calibration.json")
    assert Calibration.read(tmp_path).scores == current.scores
    with pytest.raises(byrote.StaleCalibrationError, match=r"earlier version.*authors' code"):
        byrote.Scanner(Mixture(), calibration=tmp_path)
