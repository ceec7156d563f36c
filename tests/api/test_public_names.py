"""The public names and keywords that the documentation specifies."""

import inspect
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import byrote
from byrote.data.reading import read_samples
from byrote.features.names import SPACE_NAMES
from byrote.geometry import Field, SharedProbeCache
from byrote.lab import Architecture, Training, Transformer
from byrote.tasks.sweep.options import SweepOptions
from tests.paths import STORED

LOAD_KEYWORDS = "lora base resolution prediction_type device dtype batch_size"
SCORER_KEYWORDS = "benign calibration detector rate seed progress"
SWEEP_KEYWORDS = " ".join(field.name for field in fields(SweepOptions))
KEYWORDS = {
    "sweep": f"{SWEEP_KEYWORDS} base lora ema resolution prediction_type device batch_size out overwrite progress",
    "Monitor": f"{SWEEP_KEYWORDS} out patience resume overwrite",
    "scan": f"{SCORER_KEYWORDS} column labels pictures steps guidance shareable out overwrite {LOAD_KEYWORDS}",
    "Scanner": f"{SCORER_KEYWORDS} {LOAD_KEYWORDS}",
    "track": f"benign band pairs steps guidance seed shareable out overwrite progress {LOAD_KEYWORDS}",
    "mitigate": f"{SCORER_KEYWORDS} train verify explain samples strength steps guidance shareable out overwrite "
    f"{LOAD_KEYWORDS}",
    "Guard": "calibration rate detector resolution train verify samples strength",
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_keywords_are_declared(name):
    parameters = inspect.signature(getattr(byrote, name)).parameters
    assert set(KEYWORDS[name].split()) <= set(parameters)
    assert inspect.Parameter.VAR_KEYWORD not in {parameter.kind for parameter in parameters.values()}


@pytest.mark.parametrize("name", ["sweep", "Monitor"])
def test_sweep_options_keep_their_defaults_and_are_all_forwarded(name, monkeypatch):
    class InterceptedError(Exception):
        pass

    def intercept(**options):
        raise InterceptedError(options)

    parameters = inspect.signature(getattr(byrote, name)).parameters
    assert {key: parameters[key].default for key in SWEEP_KEYWORDS.split()} == vars(SweepOptions())
    monkeypatch.setattr(f"byrote.api.{name.lower()}.SweepOptions", intercept)
    options = {key: object() for key in SWEEP_KEYWORDS.split()}
    with pytest.raises(InterceptedError) as intercepted:
        getattr(byrote, name)(None, None, **options)
    assert intercepted.value.args == (options,)


@pytest.mark.parametrize("name", ["audit", "sweep", "Monitor"])
def test_space_annotation_lists_every_feature_space(name):
    assert get_args(inspect.signature(getattr(byrote, name)).parameters["space"].annotation) == SPACE_NAMES


def test_dir_lists_the_lazy_names_without_importing_them():
    program = (
        "import sys, byrote, byrote.lab, byrote.geometry\n"
        "assert all(set(module.__all__) <= set(dir(module)) for module in (byrote, byrote.lab, byrote.geometry))\n"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("file", "name", "key"),
    [
        ("audit-v1-table.json", "AuditResult", "verdict"),
        ("sweep-v1.json", "SweepResult", "recommended_step"),
        ("scan-v1.json", "ScanResult", "n_flagged"),
        ("track-v1.json", "TrackResult", "steps"),
        ("mitigate-v1", "MitigationResult", "prompts"),
    ],
)
def test_result_classes_are_exported_and_support_key_access(file, name, key):
    result = byrote.read_result(STORED / file)
    assert isinstance(result, getattr(byrote, name))
    assert (key in result, "absent" in result, 0 in result) == (True, False, False)
    assert dict(result)[key] == result[key] == getattr(result, key)


def test_training_and_field_accept_their_documented_keywords(tmp_path, testbed):
    training = Training(Transformer(Architecture(4, 2, layers=1)), np.eye(4, dtype=int), folder=tmp_path)
    next(training.checkpoints(steps=[2]))
    assert list(tmp_path.glob("run-*/step-2.safetensors"))
    field = Field(SharedProbeCache(testbed), testbed.null_condition(1))
    torch.testing.assert_close(field.start(n=3), field.scales(testbed.schedule.steps)[1] * field.noise(n=3))
    assert not torch.equal(field.noise(n=3), field.noise(n=4))


@torch.no_grad()
def test_guided_denoiser_delegates_other_attributes_to_the_original(testbed):
    guided, z, t = testbed.guided(3), torch.ones(1, *testbed.shape), torch.tensor([500])
    for name in ("serving", "batch_size", "picture_shape", "conditional", "token_limit", "start_token", "pipeline"):
        assert getattr(guided, name) == getattr(testbed, name)
    assert guided.modules() == testbed.modules()
    assert torch.equal(guided.decode(z), testbed.decode(z))
    condition = guided.encode_text(["a dark coat"])[0]
    unconditional, conditional = (testbed.output(z, t, value) for value in (testbed.null_condition(1), condition))
    torch.testing.assert_close(
        guided.output(z, t, condition), unconditional + 3 * (conditional - unconditional), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("convert", "suffix"), [(str, ".png"), (Path, ".png"), (str, ""), (Path, "")])
def test_a_list_of_paths_keeps_its_order_and_its_hidden_directories(tmp_path, scenes, convert, suffix):
    paths = [tmp_path / directory / f"{name}{suffix}" for directory, name in [("b", 2), (".cache", 10), ("a", 1)]]
    for path, pixels in zip(paths, scenes, strict=False):
        path.parent.mkdir()
        Image.fromarray(pixels).save(path, "PNG")
    images = read_samples(list(map(convert, paths)), "train")
    assert np.array_equal([images.open(row) for row in range(len(images))], scenes[:3])


@pytest.mark.parametrize("command", ["track", "mitigate"])
def test_prompts_are_read_from_a_path_or_data_frame_but_not_from_a_string(
    testbed, testbed_calibration, tmp_path, command
):
    def list_prompts(prompts):
        options = {"band": 5, "pairs": 2, "steps": 1} if command == "track" else {"calibration": testbed_calibration}
        return [row.prompt for row in getattr(byrote, command)(testbed, prompts, **options).prompts]

    frame = pd.DataFrame({"prompt": ["a dark coat", "a slim dress"], "id": [1, 2]})
    frame.to_csv(file := tmp_path / "prompts.csv", index=False)
    assert list_prompts(file) == list_prompts(frame) == frame.prompt.tolist()
    assert list_prompts(["prompts.csv"]) == ["prompts.csv"]
    for text in (str(file), "mistyped.txt"):
        with pytest.raises(byrote.InputError, match="looks like a file name"):
            list_prompts(text)


@pytest.mark.parametrize("command", ["track", "mitigate"])
def test_a_mistyped_prompt_file_is_an_error(run, command):
    status, _, stderr = run(command, "testbed", "promts.txt")
    assert (status, "no such file" in stderr) == (2, True)
