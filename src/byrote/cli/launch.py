"""Running the command under `torchrun` or `accelerate launch`."""

__lazy_modules__ = ["byrote.runtime", "psutil"]

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

import psutil

from byrote.runtime import process_group

_LAUNCHER_VARIABLE = "TORCHELASTIC_RUN_ID"  # accelerate starts its processes through torchrun


@contextmanager
def join_launcher() -> Iterator[bool]:
    """Join the launcher's process group, if any. Yield whether this is rank 0, the only rank that prints."""
    if not _is_started_by_launcher():
        yield True
        return
    with process_group.all_processes(), redirect_stdout(io.StringIO()) if process_group.get_rank() else nullcontext():
        yield process_group.get_rank() == 0


def _is_started_by_launcher() -> bool:
    """Check the parent too: a subprocess of one training rank inherits the variable, but has no peers to join."""
    if _LAUNCHER_VARIABLE not in os.environ:
        return False
    parent = psutil.Process().parent()
    return parent is None or _LAUNCHER_VARIABLE not in parent.as_dict(["environ"], ad_value={})["environ"]
