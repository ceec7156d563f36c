"""Concurrent commands, a full disk and exhausted GPU memory give a correct result or a clear error."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import byrote
from byrote.diffusion.generation import decode_latents, generate_latents
from byrote.geometry import Rigidity, SharedProbeCache
from byrote.runtime.output_lock import NumberedDirectory
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig, SoftPrompts
from tests.paths import STORED

ROWS = np.random.default_rng(0).standard_normal((3, 200, 8))


@pytest.fixture
def running_audit(tmp_path):
    """An audit that holds the lock of tmp_path/out until the event is set."""
    started, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(
            byrote.audit, *ROWS, out=tmp_path / "out", progress=lambda *_: started.set() or release.wait()
        )
        started.wait()
        yield release, future
        release.set()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_different_run_is_rejected_while_the_lock_is_held(running_audit, tmp_path, overwrite):
    release, future = running_audit
    with pytest.raises(byrote.InputError, match="Another command is writing"):
        byrote.audit(*ROWS, seed=1, out=tmp_path / "out", overwrite=overwrite)
    release.set()
    assert future.result() == byrote.read_result(tmp_path / "out")


def test_default_output_uses_the_next_numbered_directory(running_audit, tmp_path):
    result = byrote.audit(*ROWS, seed=1, out=(directory := NumberedDirectory(str(tmp_path / "out"))))
    assert (Path(directory).name, byrote.read_result(directory)) == ("out-2", result)


def test_the_same_run_waits_for_the_lock(running_audit, tmp_path):
    (release, future), stages = running_audit, []
    second = byrote.audit(*ROWS, out=tmp_path / "out", progress=lambda stage, *_: stages.append(stage) or release.set())
    assert stages[0].startswith("Waiting") and second == future.result() == byrote.read_result(tmp_path / "out")


@pytest.mark.parametrize("stored_name", ["scan-v1.json", "mitigate-v1"])
def test_a_full_disk_at_any_write_leaves_the_old_result_intact(stored_name, tmp_path, monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def fsync_until_full(descriptor):
        if not next(remaining_writes):
            raise OSError(errno.ENOSPC, "full")

    byrote.save_result(old := byrote.read_result(STORED / stored_name), tmp_path)
    before, new = read_files(), replace(old, seed=old.seed + 1)
    monkeypatch.setattr(os, "fsync", fsync_until_full)
    for write_count in range(4):
        remaining_writes = iter(range(write_count, -1, -1))
        with pytest.raises(byrote.InputError, match=r"cannot be written \(No space left"):
            byrote.save_result(new, tmp_path, overwrite=True)
        assert read_files() == before


def test_an_unwritable_directory_is_rejected_before_computing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not apply to root
    with pytest.raises(byrote.InputError, match="not a writable directory"):
        byrote.audit(*ROWS, out=tmp_path / "out", progress=lambda *_: pytest.fail("the computation started"))


@pytest.mark.parametrize(
    ("error", "expected_message"), [(MemoryError(), "memory ran out"), (OSError(28, "Full", "x"), "Full: 'x'")]
)
def test_the_cli_shows_no_traceback_for_system_errors(run, monkeypatch, error, expected_message):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("byrote.api.audit.ReferenceSet", raise_error)
    status, _, stderr = run("audit", "--train=a", "--generated=b")
    assert (status, expected_message in stderr) == (2, True)


def test_batches_shrink_until_they_fit_the_gpu():
    def optimize_and_generate():
        soft_prompts = SoftPrompts(
            SharedProbeCache(model), Rigidity().get_optimization_objective(), prompts, OptimizerConfig()
        )
        soft_prompts.step(list(range(len(prompts))))
        return decode_latents(
            model, generate_latents(model, soft_prompts.condition, range(3), 0, model.serving.with_overrides(2, None))
        )

    def limit_batch_size(module, arguments):
        if len(arguments[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    model, prompts = byrote.load("testbed", device="cpu"), ["a dark coat", "a slim dress", "a light bag"]
    expected, max_batch_size = optimize_and_generate(), 2
    for module in (model.network, model.pipeline.vae.decoder):
        module.register_forward_pre_hook(limit_batch_size)
    np.testing.assert_allclose(optimize_and_generate(), expected, atol=1)
    max_batch_size = 0
    with pytest.raises(byrote.InputError, match="does not fit in the GPU's memory"):
        optimize_and_generate()
