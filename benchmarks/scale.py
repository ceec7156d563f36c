"""Time and peak memory of the commands on the largest inputs: a million vectors, images and prompts."""

import os
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.measuring import measure_subprocess

build_audit_command = CASES["audit, vectors"].command
SCAN_COMMAND = ["scan", "benchmarks.own_network:build_conditional_model", "prompts.txt"]
LARGEST_CASES = {
    "50,000 x 1,000,000 vectors of 384": ("write_vectors(50_000, 1_000_000)", build_audit_command),
    "100 x 1,000,000 JPEGs of 32 x 32, in tars": ("write_shards(100, 1_000_000)", build_audit_command),
    "1,000,000 prompts, on a model that costs nothing": ("write_prompts(1_000_000)", lambda: SCAN_COMMAND),
}

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    print("| Input | On disk | Peak memory | Time |\n|---|---|---|---|")
    for name, (writer, command) in LARGEST_CASES.items():
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            measure_subprocess("-c", f"from benchmarks import inputs; inputs.{writer}")
            disk_megabytes = sum(file.stat().st_size for file in Path().rglob("*")) / 1e6
            seconds, megabytes, _ = measure_subprocess("-m", "byrote", *command())
        print(f"| {name} | {disk_megabytes:,.0f} MB | {megabytes:,.0f} MB | {seconds:.0f} s |", flush=True)
