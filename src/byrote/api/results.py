"""Saving results to output directories, and reading them back."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from byrote.errors import InputError
from byrote.geometry.calibration import Calibration
from byrote.lab.results import DemoResult, GeometryResult, LabResult, TestbedResult
from byrote.report import render_report
from byrote.report.shareable import redact_result
from byrote.runtime import process_group
from byrote.runtime.atomic import Content
from byrote.runtime.cache import make_temporary_directory
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.output_lock import StrPath, get_private_directory, lock_output
from byrote.runtime.ownership import OwnedFiles
from byrote.runtime.progress import Progress
from byrote.runtime.results import REPORT_NAME, RESULT_NAME, RunIdentity, read_result_as
from byrote.tasks.audit.results import AuditResult
from byrote.tasks.dedup.results import DedupResult
from byrote.tasks.filter.results import FilterResult
from byrote.tasks.generate.results import GenerateResult
from byrote.tasks.mitigate.results import MitigationResult
from byrote.tasks.scan.results import ScanResult
from byrote.tasks.split.results import SplitResult
from byrote.tasks.sweep.results import SweepResult
from byrote.tasks.track.results import TrackResult

_RESULT_TYPES: dict[str, type[RunIdentity]] = {
    "audit": AuditResult,
    "calibration": Calibration,
    "dedup": DedupResult,
    "demo": DemoResult,
    "filter": FilterResult,
    "generate": GenerateResult,
    "geometry": GeometryResult,
    "lab": LabResult,
    "mitigate": MitigationResult,
    "scan": ScanResult,
    "split": SplitResult,
    "sweep": SweepResult,
    "testbed": TestbedResult,
    "track": TrackResult,
}
# The keys that name the data sets that a command writes, which its result does not contain.
_DATA_KEYS = {"dedup": ("deduplicated",), "filter": ("kept",), "generate": ("images",), "split": ("train", "holdout")}


def save_result(result: RunIdentity, out: StrPath, *, overwrite: bool = False) -> None:
    """Save a result as result.json and report.html, with its other files, such as a scan's scores.csv.

    Args:
        result: The result of any command. It is redacted first if it is marked as shareable.
        out: Output directory. It is created if necessary.
        overwrite: Replace the result of a different run in `out`.

    Raises:
        InputError: `out` cannot be written, is locked by another process, or holds a different run or files that
            byrote does not own.

    Example:
        >>> import byrote, numpy as np
        >>> result = byrote.audit(*np.random.default_rng(0).standard_normal((3, 100, 8)))
        >>> byrote.save_result(result, "audit")
    """
    result = redact_result(result)
    with lock_output(out, result, overwrite, names=list(result.list_files())) as directory:
        write_result(result, directory, overwrite, extra_files=_list_saved_data(result, directory))


def _list_saved_data(result: RunIdentity, directory: Path) -> dict[str, Content]:
    """List the data sets that the same run wrote to `directory`. Saving would delete them unless it rewrites them."""

    def copy_path(source: Path, target: Path) -> object:
        return shutil.copytree(source, target, symlinks=True) if source.is_dir() else shutil.copyfile(source, target)

    try:
        saved = read_result(directory)
    except InputError:
        return {}
    names = [saved[key] for key in _DATA_KEYS.get(saved.command, ()) if saved.is_same_run(result)]
    return {name: partial(copy_path, directory / name) for name in names if name and (directory / name).exists()}


def write_result(
    result: RunIdentity,
    directory: Path,
    overwrite: bool,
    file_names: Sequence[str] = (),
    extra_files: Mapping[str, Content] | None = None,
) -> None:
    """Write a result's files to a locked output directory, on rank 0 only.

    Args:
        result: The result, already redacted if it is shareable.
        directory: Output directory that the caller has locked for `file_names`.
        overwrite: Replace files of a different run.
        file_names: Relative paths of the additional files that this run may write.
        extra_files: Content to write together with the result, by relative path.

    Raises:
        InputError: A file cannot be written or must not be replaced.
    """

    def write_files() -> None:
        files: dict[str, Content] = {
            RESULT_NAME: msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n",
            REPORT_NAME: render_report(result).encode(),
            **result.list_files(),
            **(extra_files or {}),
        }
        OwnedFiles(directory, result.command, {*files, *file_names}).write(files, overwrite)

    process_group.run_on_rank_zero(write_files)


def get_work_directory(identity: RunIdentity, directory: Path) -> Path:
    """Get the directory for a run's caches and checkpoints.

    Args:
        identity: The run's identity.
        directory: The run's locked output directory.

    Returns:
        `directory`, or a private directory outside it if the run is shareable.
    """
    return get_private_directory(directory) if identity.is_shareable else directory


def run_and_save[Result: RunIdentity](
    identity: RunIdentity,
    compute_result: Callable[[RunContext], Result],
    out: StrPath | None,
    overwrite: bool,
    progress: Progress,
    file_names: Sequence[str] = (),
    extra_files: Mapping[str, Content] | None = None,
) -> Result:
    """Lock the output directory, compute a result, redact it if it is shareable, and save it.

    Args:
        identity: The run's command, settings, seed and input hashes. It must be equal on all ranks.
        compute_result: Computes the result. Its context has a directory for caches.
        out: Output directory. If None, caches go to a temporary directory and nothing is saved.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.
        file_names: Relative paths of the additional files that the result may write.
        extra_files: Content to write together with the result, by relative path.

    Returns:
        The result as it was saved.

    Raises:
        InputError: The ranks have different identities, or `out` cannot be written or holds a different run.
    """
    identity = redact_result(identity)
    file_names = [*file_names, *(extra_files or ())]
    process_group.all_gather(lambda: None, hash_json(identity))  # raises unless all ranks have the same identity
    manager = make_temporary_directory() if out is None else lock_output(out, identity, overwrite, progress, file_names)
    with manager as directory:
        work_directory = directory if out is None else get_work_directory(identity, directory)
        result = redact_result(compute_result(RunContext(progress, work_directory)))
        if out is not None:
            write_result(result, directory, overwrite, file_names, extra_files)
    return result


def read_result(path: StrPath) -> Any:
    """Read a saved result.

    Args:
        path: A result.json or the directory that contains it.

    Returns:
        An instance of the result class of the command that saved it, such as `AuditResult`.

    Raises:
        InputError: `path` is missing or malformed, or was written by a newer version of byrote.

    Example:
        >>> import byrote, numpy as np
        >>> result = byrote.audit(*np.random.default_rng(0).standard_normal((3, 100, 8)), out="audit")
        >>> byrote.read_result("audit") == result
        True
    """
    command = read_result_as(RunIdentity, Path(path)).command
    if command not in _RESULT_TYPES:
        raise InputError(f"{path} is a result of the unknown command {command!r}. Upgrade byrote to read it.")
    result = read_result_as(_RESULT_TYPES[command], Path(path))
    result.load_files(Path(path) if Path(path).is_dir() else Path(path).parent)
    return result
