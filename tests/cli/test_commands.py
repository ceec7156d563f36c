"""End-to-end tests of the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

import byrote

INPUT_FLAGS = ("--train", "train.csv", "--holdout", "holdout.csv", "--generated")


@pytest.fixture(autouse=True)
def input_tables(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    train, holdout, unseen = rng.integers(10, 19, size=(3, 600, 12))
    for name, rows in {
        "train": train,
        "holdout": holdout,
        "unseen": unseen,
        "copies": train[:50],
        "one": train[:1],
    }.items():
        np.savetxt(f"{name}.csv", rows, "%d", ",", header=",".join("abcdefghijkl"), comments="")


def test_saved_json_equals_the_api_result(run, tmp_path):
    status, stdout, stderr = run("audit", *INPUT_FLAGS, "copies.csv", "--out", "out", "--seed", "3")
    result = byrote.audit("train.csv", "copies.csv", "holdout.csv", seed=3)
    assert status == 0
    assert all(
        text in stdout for text in ("Verdict: copying. The model copies training data.", "symbols", "report.html")
    )
    assert "Comparing the samples" in stderr
    assert json.loads((tmp_path / "out/result.json").read_text()).keys() == vars(result).keys()
    assert byrote.read_result("out") == result


@pytest.mark.parametrize(
    ("samples", "condition", "expected"),
    [
        ("copies", "copying", 1),
        ("copies", "biased", 1),
        ("one", "biased", 0),
        ("one", "inconclusive", 1),
        ("unseen", "inconclusive", 0),
    ],
)
def test_fail_on_sets_the_exit_status(run, samples, condition, expected):
    assert run("audit", *INPUT_FLAGS, f"{samples}.csv", "--fail-on", condition)[0] == expected


def test_replacing_a_different_run_requires_overwrite(run, tmp_path):
    assert (
        run("audit", *INPUT_FLAGS, "unseen.csv", "--out", "out")[0]
        == run("audit", *INPUT_FLAGS, "unseen.csv", "--out", "out")[0]
        == 0
    )
    status, _, stderr = run("audit", *INPUT_FLAGS, "copies.csv", "--out", "out")
    assert (status, "--overwrite" in stderr, byrote.read_result("out").n_generated) == (2, True, 600)
    assert run("audit", *INPUT_FLAGS, "copies.csv", "--out", "out", "--overwrite")[0] == 0
    assert byrote.read_result("out").n_generated == 50
    for samples in ("unseen.csv", "copies.csv", "unseen.csv"):
        run("audit", *INPUT_FLAGS, samples)
    assert sorted(path.name for path in tmp_path.glob("byrote-audit*")) == ["byrote-audit", "byrote-audit-2"]


def test_out_must_be_a_directory(run):
    status, _, stderr = run("audit", *INPUT_FLAGS, "unseen.csv", "--out", "train.csv/out")
    assert (status, "not a writable directory" in stderr) == (2, True)


def test_file_names_are_escaped_in_the_terminal(run):
    status, _, stderr = run("audit", *INPUT_FLAGS, "[bold]x[-]\x1b[31m.csv")
    assert status == 2
    assert stderr.startswith(r"Error: generated ([bold]x[-]\x1b[31m.csv): there is no such file")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ requires Python 3.15")
@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [(["--help"], {"numpy", "torch"}), (["audit", *INPUT_FLAGS, "unseen.csv"], {"torch", "diffusers", "matplotlib"})],
)
def test_commands_do_not_import_unneeded_modules(arguments, forbidden_modules):
    program = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "runpy.run_module('byrote', run_name='__main__')"
    )
    stdout = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    ).stdout
    imported = set(stdout.splitlines()[-1].split())
    assert "typer" in imported
    assert not imported & forbidden_modules


def test_a_command_that_imports_triton_exits_without_warnings():
    pytest.importorskip("triton")
    program = "import triton, byrote.cli; byrote.cli.main()"
    process = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert process.stderr == ""


def test_lab_toy_accepts_every_size_as_an_option(run):
    sizes = {"runs": 1, "n_train": 64, "n_holdout": 32, "n_samples": 100, "points": 3, "depth": 3}
    status, stdout, _ = run("lab", "toy", *(f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()))
    assert (status, "This will take" in stdout, "Lowest test loss" in stdout) == (0, True, True)
    assert byrote.read_result("byrote-lab") == byrote.lab.toy(**sizes)


def test_modules_import_without_lazy_imports():
    """Python 3.12 ignores `__lazy_modules__`, so no import cycle may depend on it."""
    program = (
        "import sys\n"
        "if hasattr(sys, 'set_lazy_imports_filter'): sys.set_lazy_imports_filter(lambda *_: False)\n"
        "import byrote.cli\n"
        "assert 'matplotlib' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("byrote sw", ["sweep"]), ("byrote scan --pred", ["--prediction-type"]), ("byrote --version sw", ["sweep"])],
)
def test_shell_completion_suggests_commands_and_options(run, monkeypatch, line, expected):
    assert "--install-completion" in run("--help")[1]
    monkeypatch.setenv("_BYROTE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(len(line.split()) - 1))
    assert run()[1].split() == expected


def test_space_is_case_insensitive(run):
    assert run("audit", *INPUT_FLAGS, "one.csv", "--space", "VECTORS", "--out", "out")[0] == 0
    assert byrote.read_result("out").space == "vectors"


MODEL_OPTIONS = {
    "steps": 3, "guidance": 1.5, "lora": "adapter", "base": "pipeline", "resolution": "64x32", "device": "cpu",
    "prediction_type": "sample", "dtype": "bf16", "batch_size": 2, "scheduler": "Euler", "frames": 5,
    "negative_prompt": "blur", "lora_scale": 0.5, "offload": "model", "variant": "fp16",
}  # fmt: skip


@pytest.mark.parametrize("command", ["scan", "track", "mitigate", "sweep"])
@pytest.mark.parametrize("options", [MODEL_OPTIONS, {}], ids=["given", "default"])
def test_model_options_are_forwarded(run, monkeypatch, command, options):
    received = {}

    def intercept(*arguments, **keywords):
        received.update(keywords)
        if command == "sweep":
            load_options, sweep_options = arguments[3:5]
            received.update(vars(load_options) | load_options.deployment._asdict() | vars(sweep_options))
        raise byrote.InputError("intercepted")

    if command == "sweep":
        monkeypatch.setattr(sys.modules["byrote.cli.sweep"], "Sweep", intercept)
    else:
        monkeypatch.setattr(f"byrote.api.{command}.{command}", intercept)
    positional = ["run"] if command == "sweep" else ["model", "prompt"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run(command, *positional, *flags)[0] == 2
    assert {name: received[name] for name in MODEL_OPTIONS} == dict.fromkeys(MODEL_OPTIONS) | options
