"""byrote replaces or deletes only what it recorded writing, and writes nothing before it holds the lock."""

import shutil
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import pytest

import byrote
from byrote.runtime import atomic
from byrote.runtime.output_lock import NumberedDirectory
from tests import shared_jobs
from tests.paths import STORED


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    return path


def fail_on_progress(*_):
    pytest.fail("the computation started")


@pytest.fixture
def jobs(testbed, testbed_calibration, tmp_path_factory):
    np.save(rows_path := tmp_path_factory.mktemp("data") / "rows.npy", shared_jobs.ROWS[0])
    return {
        "audit": lambda **options: byrote.audit(*shared_jobs.ROWS, **options),
        "split": lambda **options: byrote.split(rows_path, **options),
        "scan": lambda **options: byrote.scan(testbed, ["a coat"], calibration=testbed_calibration, **options),
        "mitigate": lambda **options: byrote.mitigate(testbed, "a coat", calibration=testbed_calibration, **options),
        "demo": lambda **options: byrote.demo(steps=(2, 4), **options),
        "testbed": lambda **options: byrote.lab.build_testbed(steps=1, **options),
    }


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("audit", "result.json"),
        ("audit", "report.html"),
        ("split", "holdout.npy"),
        ("scan", "scores.csv"),
        ("scan", "calibration.json"),
        ("mitigate", "calibration.json"),
        ("mitigate", "embeddings/prompt-1.safetensors"),
        ("demo", "data/train.npy"),
        ("testbed", "model/notes.txt"),
    ],
)
def test_a_user_file_is_rejected_before_computing_even_with_overwrite(jobs, tmp_path, command, name):
    user_file = write_user_file(tmp_path / name)
    with pytest.raises(byrote.InputError, match="Move it, or choose another --out"):
        jobs[command](out=tmp_path, overwrite=True, progress=fail_on_progress)
    assert user_file.read_text() == "user data"


def test_default_output_skips_a_directory_with_a_user_file(jobs, tmp_path):
    write_user_file(tmp_path / "out/scores.csv")
    jobs["scan"](out=(directory := NumberedDirectory(str(tmp_path / "out"))))
    assert Path(directory).name == "out-2"


def test_only_recorded_embeddings_are_deleted(tmp_path):
    result = byrote.read_result(STORED / "mitigate-v1")
    user_file = write_user_file(tmp_path / "embeddings/style.safetensors")
    byrote.save_result(result, tmp_path)
    assert (tmp_path / "embeddings/prompt-1.safetensors").exists()
    failed = replace(result, seed=1, prompts=[replace(result.prompts[0], status="failed", file="")])
    byrote.save_result(failed, tmp_path, overwrite=True)
    assert (list(user_file.parent.iterdir()), user_file.read_text()) == ([user_file], "user data")


def test_an_edited_output_is_replaced_only_with_overwrite(jobs, tmp_path):
    jobs["scan"](out=tmp_path)
    original, edited = (tmp_path / "scores.csv").read_text(), write_user_file(tmp_path / "scores.csv")
    with pytest.raises(byrote.InputError, match="has changed since"):
        jobs["scan"](out=tmp_path)
    assert edited.read_text() == "user data"
    jobs["scan"](out=tmp_path, overwrite=True)
    assert edited.read_text() == original


def test_another_command_preserves_the_output_of_a_split(jobs, tmp_path):
    jobs["split"](out=tmp_path)
    jobs["audit"](out=tmp_path, overwrite=True)
    assert len(np.load(tmp_path / "train.npy")) + len(np.load(tmp_path / "holdout.npy")) == 600


def test_a_directory_without_a_manifest_can_be_rewritten(tmp_path):
    shutil.copytree(STORED / "mitigate-v1", out := tmp_path / "out")
    byrote.save_result(result := byrote.read_result(out), out)
    assert byrote.read_result(out) == result


def test_a_kill_between_the_renames_leaves_files_that_the_rerun_owns(tmp_path, monkeypatch):
    def rename_until_report(path, target):
        if Path(target).name == "report.html":
            raise KeyboardInterrupt
        return rename(path, target)

    old, rename = byrote.read_result(STORED / "scan-v1.json"), Path.replace
    byrote.save_result(old, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_until_report)
        byrote.save_result(replace(old, seed=5), tmp_path, overwrite=True)
    byrote.save_result(replace(old, seed=5), tmp_path)
    assert "seed 5" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["search", "split", "sweep", "monitor", "scan"])
def test_every_write_happens_under_the_lock(name, testbed, tmp_path, monkeypatch):
    def write_and_check_lock(temporary_path, content):
        if temporary_path.is_relative_to(out):
            with pytest.raises(filelock.Timeout):
                filelock.FileLock(out / ".byrote-lock").acquire(blocking=False)
            directories.add(temporary_path.relative_to(out).parts[0])
        write(temporary_path, content)

    out, write, directories = tmp_path / "out", atomic._write_content, set()
    shared_jobs.patch_chunk_sizes(monkeypatch)
    monkeypatch.setattr(atomic, "_write_content", write_and_check_lock)
    shared_jobs.make_jobs(testbed)[name](out)
    assert "work" in directories
