"""Timing and memory measurement. It has no large imports, since a child inherits its parent's peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory, including mapped files
    output: str


def time_call(function):
    _synchronize_gpu()
    start = time.perf_counter()
    result = function()
    _synchronize_gpu()
    return result, time.perf_counter() - start


def _synchronize_gpu():
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_implementations(implementations, repeats=3):
    """Return each implementation's result and minimum time, by name. Runs alternate, so that load affects all."""
    results, times = {}, {}
    for _ in range(repeats):
        for name, function in implementations.items():
            results[name], seconds = time_call(function)
            times[name] = min(times.get(name, seconds), seconds)
    return results, times


def measure_min_seconds(function, repeats=3):
    return min(time_call(function)[1] for _ in range(repeats))


def measure_subprocess(*arguments, **options):
    """Run `python` with `arguments` in a subprocess, and measure its time and peak memory."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors, **options)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        assert status == 0, errors.read()
        return Measurement(seconds, usage.ru_maxrss * 1024 / 1e6, output.read())
