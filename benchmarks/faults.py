"""Fault injection for each long command: random kills, a full disk, and concurrent runs in one output directory.

python -m benchmarks.faults [COMMAND]... The final result must equal that of a fault-free run, byte for byte, and no
stored chunk may be recomputed. Where the command supports it, each launch uses one or two processes at random.
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil

import byrote
from benchmarks import inputs
from benchmarks.cases import CASES
from benchmarks.measuring import time_call

KILL_COUNT = 3
SIZES = {
    "audit, vectors": (20_000, 100_000),
    "split": (50_000,),
    "sweep": (10,),
    "scan": (2_000,),
    "track": (4,),
    "mitigate": (8,),
    "lab toy": (5_000,),
    "lab grammar": (100,),
    "lab geometry": (8,),
}
EXTRA_OPTIONS = {"track": ["--batch-size=12"], "mitigate": ["--batch-size=8"], "lab toy": ["--runs=4"]}
TWO_PROCESS_LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def start_command(arguments, out, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "byrote", *arguments, f"--out={out}"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def wait_for_exit(process, expected_status=0):
    errors = process.communicate()[1]
    assert process.returncode == expected_status and "Traceback" not in errors, errors
    return errors


def wait_until_running(process, out):
    marker = Path(out, ".byrote-running.json")
    initial_entry_count = len(list(Path(out).glob("work/*")))
    marker.unlink(missing_ok=True)
    while not marker.exists() and len(list(Path(out).glob("work/*"))) == initial_entry_count and process.poll() is None:
        time.sleep(0.01)


def get_chunk_inodes():
    files = Path("out").rglob("*.safetensors")
    return {
        file: file.stat().st_ino for file in files if file.stem != "training-state" and "embeddings" not in file.parts
    }


def inject_faults(name, rng):
    case = CASES[name]
    chunk_inodes = {}
    getattr(inputs, case.inputs)(*SIZES[name])
    arguments = case.command(*SIZES[name]) + EXTRA_OPTIONS.get(name, [])
    wait_until_running(reference_process := start_command(arguments, "reference"), "reference")
    _, seconds = time_call(lambda: wait_for_exit(reference_process))

    disk_full_process = start_command(
        arguments, "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    )
    assert "cannot be written" in wait_for_exit(disk_full_process, 2)
    chunk_counts = []
    for _ in range(KILL_COUNT):
        process = start_command(
            arguments, "out", TWO_PROCESS_LAUNCHER if not name.startswith("lab") and rng.random() < 0.5 else ()
        )
        wait_until_running(process, "out")
        time.sleep(rng.uniform(0, 0.6 * seconds))
        with suppress(psutil.NoSuchProcess):
            for child in [*process.children(), process]:
                child.kill()
        process.communicate()
        if Path("out/result.json").exists():
            byrote.read_result("out")
        chunk_inodes = get_chunk_inodes() | chunk_inodes
        chunk_counts.append(len(chunk_inodes))
    for process in [start_command(arguments, "out") for _ in range(2)]:
        wait_for_exit(process)
    assert chunk_inodes.items() <= get_chunk_inodes().items()
    assert Path("out/result.json").read_bytes() == Path("reference/result.json").read_bytes()
    print(f"{name}: the same result; of {len(get_chunk_inodes())} chunks, the kills left {chunk_counts}", flush=True)


if __name__ == "__main__":
    os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), OMP_NUM_THREADS="1")
    for name in (name for name in SIZES if name.startswith(tuple(sys.argv[1:] or [""]))):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            inject_faults(name, random.Random(name))
