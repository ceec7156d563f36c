"""Time and peak memory of `benchmarks.cases`, as a table. python -m benchmarks.interfaces [CASE NAME PREFIX]...

The command, Python's first call and the baseline each start in a new process, with empty caches except for the compiled
kernels. The warm time is that of a second call, with another output directory.
"""

import os
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.measuring import measure_subprocess, time_call

ROOT = Path(__file__).parents[1]


def run_child(role, name, size_index):
    case = CASES[name]
    sizes = case.sizes[int(size_index)]
    if role == "inputs":
        getattr(import_module("benchmarks.inputs"), case.inputs)(*sizes)
    elif role == "python":
        for out in ("cold", "warm"):
            os.environ["BYROTE_CACHE"] = f"cache-{out}"
            print(time_call(lambda out=out: case.call(out, *sizes))[1])
    else:
        baseline = getattr(import_module("benchmarks.baselines"), case.baseline)
        print(seconds := time_call(baseline)[1])
        if seconds < 60:  # import time is negligible for longer baselines, so one call suffices
            print(time_call(baseline)[1])


def get_cold_and_warm_seconds(measurement):
    """Return the time of the first call including process startup and exit, and the time of the last call."""
    first_seconds, *later_seconds = map(float, measurement.output.split())
    return measurement.seconds - sum(later_seconds), later_seconds[0] if later_seconds else first_seconds


def measure_case(name, size_index):
    def run_role(role):
        return measure_subprocess("-m", "benchmarks.interfaces", "--child", role, name, size_index)

    case = CASES[name]
    command = None
    ratios = ["", ""]
    run_role("inputs")
    if case.command:
        command = measure_subprocess("-m", "byrote", *case.command(*case.sizes[size_index]), "--out=command")
    cold, warm = get_cold_and_warm_seconds(python := run_role("python"))
    if case.baseline and size_index < case.baseline_size_count:
        baseline_cold, baseline_warm = get_cold_and_warm_seconds(run_role("baseline"))
        byrote_cold = command.seconds if command else cold
        ratios = [f"{baseline_cold:.1f}", f"{baseline_cold / byrote_cold:.1f}x, {baseline_warm / warm:.1f}x"]
    times = [f"{command.seconds:.1f}" if command else "", f"{cold:.1f}", f"{warm:.2f}"]
    return [name, case.unit.format(*case.sizes[size_index]), *times, f"{(command or python).megabytes:,.0f}", *ratios]


def print_startup_times():
    """Time startup, and an audit with uncompiled kernels, as after installation, and then with cached ones."""
    measure_subprocess("-m", "benchmarks.interfaces", "--child", "inputs", "audit, vectors", 0)
    environment = os.environ | {"NUMBA_CACHE_DIR": "kernels"}
    audit_command = CASES["audit, vectors"].command()
    first, second = (measure_subprocess("-m", "byrote", *audit_command, env=environment).seconds for _ in range(2))
    help_seconds, import_seconds = (
        measure_subprocess(*arguments).seconds for arguments in (("-m", "byrote", "--help"), ("-c", "import byrote"))
    )
    print(
        f"--help {help_seconds:.2f} s; import {import_seconds:.2f} s; "
        f"the first audit ever {first:.1f} s, then {second:.1f} s\n"
    )


def main(prefixes):
    os.environ.update(PYTHONPATH=str(ROOT), BYROTE_CACHE="cache")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        print_startup_times()
    print("| Entry point | Input | Command | Python, cold | Python, warm | MB | Baseline | Ratio: cold, warm |")
    print("|---" * 8 + "|")
    for name in (name for name in CASES if name.startswith(tuple(prefixes or [""]))):
        for size_index in range(len(CASES[name].sizes)):
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                print(f"| {' | '.join(measure_case(name, size_index))} |", flush=True)


if __name__ == "__main__":
    run_child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main(sys.argv[1:])
