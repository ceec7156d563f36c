"""Search every file in a shareable run's output directory for marker strings and images of the data."""

import base64
import re
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import byrote
from byrote.diffusion import NetworkDenoiser, Schedule
from byrote.runtime.results import mark_shareable
from tests.paths import STORED

MARKER = "zqmarker"
SHAREABLE_FILES = {
    "result.json",
    "report.html",
    "scores.csv",
    "groups.csv",
    "samples.csv",
    ".byrote-files.json",
    ".byrote-lock",
}


def find_leaks(directory, patterns=(), ignored=()):
    """List the files that are unexpected, or that contain MARKER, one of `patterns` or an image of the data."""
    leaks = []
    for path in directory.rglob("*"):
        if path.is_file() and path.relative_to(directory).parts[0] not in ignored:
            content = path.read_bytes()
            images = (base64.b64decode(data) for data in re.findall(rb"data:image/[\w+]+;base64,([\w+/=]+)", content))
            has_image = any(b"<svg" not in image[:400] and b"Matplotlib" not in image for image in images)
            has_text = MARKER.encode() in content.lower() or any(pattern in content for pattern in patterns)
            leaks += [path.name] * (path.name not in SHAREABLE_FILES or has_image or has_text)
    return sorted(leaks)


def make_table(rng, count):
    notes = [f"{MARKER} {' '.join(map(''.join, words))}" for words in rng.choice(list("abcdefgh"), (count, 5, 4))]
    table = pd.DataFrame(rng.integers(6, size=(count, 8))).add_prefix(f"{MARKER}_")
    return table.assign(**{f"{MARKER}_note": notes, f"{MARKER}_id": range(count)})


@pytest.fixture
def private_directory(tmp_path):
    (directory := tmp_path / MARKER).mkdir()
    return directory


@pytest.fixture
def images(private_directory, scenes):
    for name, pixels in (("train", scenes[:40]), ("holdout", scenes[40:80]), ("run/step-1", scenes[:40])):
        (private_directory / name).mkdir(parents=True)
        for number, image in enumerate(pixels):
            Image.fromarray(image).save(private_directory / name / f"{MARKER}{number}.png")
        captions = pd.DataFrame({"file_name": [f"{MARKER}{number}.png" for number in range(41)], "text": MARKER})
        captions.to_csv(private_directory / name / "metadata.csv", index=False)
    return private_directory


@pytest.mark.parametrize("shareable", [False, True])
def test_image_audit_and_sweep_contain_data_unless_shareable(images, tmp_path, shareable):
    options = {"holdout": images / "holdout", "shareable": shareable}
    audit = byrote.audit(images / "train", images / "run/step-1", out=tmp_path / "out/audit", **options)
    (images / f"run/{MARKER}.txt").touch()
    byrote.sweep(images / "run", images / "train", out=tmp_path / "out/sweep", **options)
    assert (audit.verdict, audit.verbatim_train) == ("copying", 40)
    assert find_leaks(tmp_path / "out") == (
        [] if shareable else ["report.html"] * 2 + ["result.json"] * 2 + ["samples.csv"]
    )


@pytest.mark.parametrize("kind", ["table", "images"])
def test_filter_and_dedup_contain_data_unless_shareable(images, tmp_path, rng, kind):
    if kind == "table":
        table = make_table(rng, 60)
        pd.concat([table, table[:3]]).to_csv(path := images / f"{MARKER}.csv", index=False)
        generated = pd.concat([table[:2], make_table(rng, 8)])
    else:
        shutil.copy(images / f"train/{MARKER}0.png", images / f"train/{MARKER}40.png")
        path, generated = images / "train", [images / f"{name}/{MARKER}1.png" for name in ("train", "holdout")]
    for shareable in (False, True):
        options = {"shareable": shareable, "overwrite": True}
        filtered = byrote.filter(path, generated, out=tmp_path / "filter", **options)
        deduplicated = byrote.dedup(path, tmp_path / "dedup", **options)
        assert filtered.n_removed and deduplicated.n_removed
        for result, data_name in ((filtered, filtered.kept), (deduplicated, deduplicated.deduplicated)):
            directory = tmp_path / result.command
            assert (directory / data_name).exists()
            leaks = find_leaks(directory, ignored=[data_name])
            assert leaks == [] if shareable else {"report.html", "result.json"} <= set(leaks)
            assert byrote.read_result(directory) == result


def test_table_sweep_redacts_errors_of_skipped_checkpoints(private_directory, tmp_path, rng):
    train, holdout, unseen = (make_table(rng, 200) for _ in range(3))
    (run := private_directory / "run").mkdir()
    edited = train.assign(**{f"{MARKER}_note": train[f"{MARKER}_note"] + " x"}).sample(frac=1, random_state=0)
    for step, table in enumerate([unseen.drop(columns=f"{MARKER}_3"), unseen, edited, train]):
        table.to_csv(run / f"{MARKER}-step-{step}.csv", index=False)
    with (run / f"{MARKER}-step-3.csv").open("a") as file:
        file.write(f"{MARKER},1")
    result = byrote.sweep(run, train, holdout, shareable=True, out=tmp_path / "out")
    assert result.skipped == ["step 0: it could not be measured.", "step 3: it could not be measured."]
    assert [(checkpoint.name, checkpoint.verdict) for checkpoint in result.checkpoints] == [
        ("step 1", "no_bias_detected"),
        ("step 2", "copying"),
    ]
    assert (find_leaks(tmp_path / "out"), byrote.read_result(tmp_path / "out")) == ([], result)


def test_cached_samples_move_out_of_a_shareable_output_directory(tmp_path):
    def copy_nearest(z, t):
        call_sizes.append(len(z))
        return train[torch.cdist(z, train).argmin(1)]

    train, holdout = torch.randn(2, 100, 8, generator=torch.Generator().manual_seed(0))
    call_sizes = []
    model = NetworkDenoiser(copy_nearest, Schedule.linear(5), (8,), "sample")
    rows = [row.tobytes() for row in train.numpy()]
    byrote.sweep({1: model}, train, holdout, out=tmp_path / "sweep")
    assert any(name.startswith("samples") for name in find_leaks(tmp_path, rows))
    call_sizes.clear()
    result = byrote.sweep({1: model}, train, holdout, out=tmp_path / "sweep", shareable=True, overwrite=True)
    assert (result.checkpoints[0].verdict, max(call_sizes)) == ("copying", 8)  # only fingerprints were computed
    byrote.Monitor(model, train, holdout, out=tmp_path / "monitor", shareable=True).check(1)
    assert find_leaks(tmp_path, rows) == []


@pytest.mark.parametrize(
    "arguments", [["scan", "--pictures=1"], ["track", "--band=5", "--pairs=2"], ["mitigate", "--samples=4"]], ids=str
)
def test_prompt_commands_redact_prompts(run, private_directory, tmp_path, arguments):
    labeled_prompts = byrote.Testbed().prompts("test")
    memorized, benign = (
        labeled_prompts.prompt[labeled_prompts.label == label].tolist() for label in ("memorized", "benign")
    )
    (private_directory / "prompts.txt").write_text(f"{memorized[0]}\n{MARKER} coat")
    (private_directory / "benign.txt").write_text("\n".join(benign[:20]))
    command = [
        arguments[0],
        "testbed",
        str(private_directory / "prompts.txt"),
        f"--benign={private_directory}/benign.txt",
        *arguments[1:],
    ]
    command += ["--steps=2", "--out=out"] + ["--rate=0.1"] * (arguments[0] != "track")
    prompts = [text.encode() for text in (memorized[0], *benign[:20])]
    assert run(*command)[0] == 0
    unredacted = byrote.read_result("out")
    assert [row.prompt for row in unredacted.prompts] == [memorized[0], f"{MARKER} coat"]
    assert run(*command, "--shareable", "--overwrite")[0] == 0
    assert [row.prompt for row in byrote.read_result("out").prompts] == ["prompt 1", "prompt 2"]
    assert find_leaks(tmp_path / "out", prompts) == []


def test_shareable_mitigation_returns_embeddings_instead_of_placeholder_prompts(testbed, testbed_calibration):
    result = byrote.mitigate(testbed, "a dark coat", calibration=testbed_calibration, shareable=True)
    expected = testbed.encode_text(["a dark coat"])[0]["encoder_hidden_states"]
    assert (result.prompts[0].status, list(result.pipeline_kwargs)) == ("unflagged", ["prompt_embeds"])
    torch.testing.assert_close(result.pipeline_kwargs["prompt_embeds"], expected)
    with pytest.raises(byrote.StaleCalibrationError, match="shareable"):
        byrote.Scanner(testbed, calibration=result.calibration)


@pytest.mark.parametrize("kind", ["table", "images"])
def test_audit_reads_the_groups_of_a_shareable_split(images, tmp_path, rng, kind):
    samples = make_table(rng, 200)
    samples.assign(**{f"{MARKER} Family": np.arange(200) // 2}).to_csv(images / "all.csv", index=False)
    path, groups = (images / "all.csv", f"{MARKER} family") if kind == "table" else (images / "train", rf"{MARKER}(\d)")
    checks = []
    for out in (tmp_path / "plain", tmp_path / "out"):
        result = byrote.split(path, out, groups=groups, shareable=out.name == "out")
        audit = byrote.audit(out / result.train, samples if kind == "table" else path, out / result.holdout)
        checks.append((audit.settings["grouped"], audit.checks))
    assert checks[0] == checks[1] and checks[0][0]
    assert find_leaks(tmp_path / "out", ignored=(result.train, result.holdout)) == []


def test_lab_and_demo_store_data_outside_a_shareable_output_directory(run, tmp_path):
    sizes = (
        "--runs=1 --n-train=50 --n-holdout=50 --n-samples=20 --n-fair=50 --layers=1 --steps=4 --points=2 --first-step=2"
    )
    assert run("lab", "grammar", *sizes.split(), "--shareable", "--out=out/lab")[0] == 0
    byrote.demo(tmp_path / "out/demo", steps=(2, 3), shareable=True)
    assert (len(list(tmp_path.rglob("report.html"))), find_leaks(tmp_path / "out")) == (3, [])


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*.json")))
def test_every_result_type_can_be_redacted_and_read_again(tmp_path, name):
    result = byrote.read_result(STORED / name)
    byrote.save_result(mark_shareable(replace(result, settings=result.settings | {"label": MARKER}), True), tmp_path)
    assert (type(byrote.read_result(tmp_path)), find_leaks(tmp_path)) == (type(result), [])


def test_fields_missing_from_the_allow_list_are_removed(tmp_path, rng):
    @dataclass(frozen=True)
    class UnlistedNote:
        text: str

    result = byrote.audit(*rng.standard_normal((3, 50, 4)), shareable=True)
    pair = replace(result.closest[0], train=MARKER)
    byrote.save_result(replace(result, sources=[MARKER], notes=[UnlistedNote(MARKER)], closest=[pair]), tmp_path)
    assert find_leaks(tmp_path) == []


def test_directory_with_non_shareable_files_is_rejected(tmp_path, rng):
    byrote.save_result(byrote.read_result(STORED / "scan-v1.json"), tmp_path)
    with pytest.raises(byrote.InputError, match="not shareable"):
        byrote.audit(*rng.standard_normal((3, 50, 4)), shareable=True, out=tmp_path, overwrite=True)
