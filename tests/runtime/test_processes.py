"""Two processes under torchrun give the same result as one, and each configuration resumes the other's run."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import msgspec
import numpy as np
import psutil
import pytest
import torch

import byrote
from tests import shared_jobs
from tests.paths import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"]
CPU_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
INTERRUPT_STAGES = {
    "search": "Comparing the samples",
    "sweep": "Confirming",
    "scan": "Scanning",
    "mitigate": "Mitigating",
}


def make_interrupting_progress(stage_prefix):
    def progress(stage, done, total):
        if stage.startswith(stage_prefix) and 2 * done > total:
            raise KeyboardInterrupt

    return progress


def get_chunk_inodes(directory):
    return {path: path.stat().st_ino for path in directory.rglob("work/**/*.safetensors")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, testbed):
    """Run every job in one process and in two. Some two-process jobs resume an interrupted single-process run."""
    directory, thread_count, single_results = tmp_path_factory.mktemp("processes"), torch.get_num_threads(), {}
    with pytest.MonkeyPatch.context() as patch:
        shared_jobs.patch_chunk_sizes(patch)
        torch.set_num_threads(1)  # as under torchrun: the number of threads decides how sums are rounded
        try:
            for name, job in shared_jobs.make_jobs(testbed).items():
                with suppress(byrote.InputError):
                    single_results[name] = job(directory / f"single-{name}")
                if name in INTERRUPT_STAGES:
                    with pytest.raises(KeyboardInterrupt):
                        job(directory / name, progress=make_interrupting_progress(INTERRUPT_STAGES[name]))
        finally:
            torch.set_num_threads(thread_count)
    initial_chunks = {name: get_chunk_inodes(directory / name) for name in INTERRUPT_STAGES}
    cold_cache_environment = CPU_ENVIRONMENT | {"BYROTE_CACHE": str(directory / "cache")}
    subprocess.run([*TORCHRUN, "tests.shared_jobs", directory], env=cold_cache_environment, check=True, timeout=300)
    logs = [(directory / f"log-{rank}.txt").read_text().splitlines() for rank in (0, 1)]
    return directory, single_results, initial_chunks, logs


@pytest.mark.parametrize("name", shared_jobs.make_jobs(None))
def test_two_processes_give_the_result_of_one(runs, name):
    directory, single_results, _, logs = runs
    if any("could not be downloaded" in line for line in logs[0]) and name == "dinov2":
        pytest.skip("DINOv2 could not be downloaded")
    contents = [(directory / run_name / "result.json").read_bytes() for run_name in (name, f"single-{name}")]
    assert contents[0] == contents[1]
    expected = msgspec.json.encode(single_results[name])
    assert {(directory / f"{name}-{rank}.json").read_bytes() for rank in (0, 1)} == {expected}
    assert not (directory / f"unused-{name}").exists()


@pytest.mark.parametrize("name", INTERRUPT_STAGES)
def test_two_processes_resume_the_chunks_of_one(runs, name):
    directory, _, initial_chunks, _ = runs
    assert initial_chunks[name] and initial_chunks[name].items() < get_chunk_inodes(directory / name).items()


def test_both_ranks_compute_and_both_raise_an_error_from_one(runs):
    for log in runs[-1]:
        assert {"sweep", "monitor", "scan", "split"} <= set(log)
        assert "have different inputs" in log[-2] and "missing.npy" in log[-1]


def test_one_process_resumes_a_killed_two_process_command(run, tmp_path, testbed, testbed_calibration):
    prompts = byrote.Testbed().prompts().prompt[:1500].tolist()
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    testbed_calibration.save(tmp_path / "calibration.json")
    command = ["scan", "testbed", "prompts.txt", "--calibration=calibration.json", "--batch-size=32", "--device=cpu"]
    launcher = psutil.Popen([*TORCHRUN, "byrote", *command], env=CPU_ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    while len(get_chunk_inodes(tmp_path)) < 5 and launcher.poll() is None:
        time.sleep(0.02)
    for process in [*launcher.children(), launcher]:
        process.kill()
    assert launcher.communicate()[1].count("Scanning ...") == 1 and not (tmp_path / "byrote-scan/result.json").exists()
    initial_chunks = get_chunk_inodes(tmp_path)
    assert run(*command)[0] == 0
    assert initial_chunks.items() < get_chunk_inodes(tmp_path).items()
    expected = byrote.scan(testbed, prompts[::5], calibration=testbed_calibration).prompts
    actual = byrote.read_result("byrote-scan").prompts[::5]
    np.testing.assert_allclose(*([row.score for row in rows] for rows in (actual, expected)), atol=1e-3)


def test_a_subprocess_of_a_training_rank_runs_without_a_process_group(tmp_path):
    np.save(tmp_path / "rows.npy", shared_jobs.ROWS[0])
    command = [sys.executable, "-m", "byrote", "audit", "--train=rows.npy", "--generated=rows.npy"]
    inherited_environment = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}
    training_command = [sys.executable, "-c", f"import subprocess; subprocess.run({command}, check=True)"]
    subprocess.run(training_command, cwd=tmp_path, env=os.environ | inherited_environment, check=True, timeout=60)
    assert byrote.read_result(tmp_path / "byrote-audit").verdict == "copying"
