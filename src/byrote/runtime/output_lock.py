"""Output directory locks: one command writes at a time, and replacing another run's result needs `overwrite`."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock
import msgspec

from byrote.errors import DirectoryTakenError, InputError
from byrote.runtime import process_group
from byrote.runtime.atomic import remove_path, remove_temporary_files, translate_write_errors, write_atomically
from byrote.runtime.cache import CACHE_DIRECTORY_NAME, get_cache_directory
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.ownership import OwnedFiles
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import REPORT_NAME, RESULT_NAME, RunIdentity, read_result_as

StrPath = str | os.PathLike[str]
_LOCK_NAME = ".byrote-lock"
_RUNNING_NAME = ".byrote-running.json"
_CACHE_NAME_PATTERN = re.compile(r"([0-9a-f]{16}){1,2}(\.safetensors)?")
_COMMANDS_WITH_MODELS = ("demo", "lab", "testbed")


class NumberedDirectory(os.PathLike[str]):
    """The first of `name`, `name-2`, `name-3` and so on that no other run uses.

    After `lock_output`, the path resolves to the directory that was locked.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.directory = Path(name)

    def __fspath__(self) -> str:
        return str(self.directory)


@contextmanager
def lock_output(
    out: StrPath,
    identity: RunIdentity,
    overwrite: bool,
    progress: Progress = ignore_progress,
    names: Sequence[str] = (),
) -> Iterator[Path]:
    """Lock the output directory for the run `identity`, and yield its path.

    A conflict is raised on entry, before any computation. If the same run already holds the lock, this waits for it.
    `names` are the files that the run may write besides result.json and report.html.
    """
    identity = RunIdentity(
        command=identity.command, seed=identity.seed, settings=identity.settings, input_hashes=identity.input_hashes
    )
    with ExitStack() as stack:

        def acquire_directory() -> str:
            if not isinstance(out, NumberedDirectory):
                return str(stack.enter_context(_lock_directory(Path(out), identity, overwrite, progress, names)))
            for number in count(1):
                if not (directory := Path(out.name + f"-{number}" * (number > 1))).is_file():
                    with suppress(DirectoryTakenError):
                        return str(stack.enter_context(_lock_directory(directory, identity, False, progress, names)))
            raise AssertionError

        directory = Path(process_group.run_on_rank_zero(acquire_directory))
        if isinstance(out, NumberedDirectory):
            out.directory = directory
        yield directory


@contextmanager
def _lock_directory(
    directory: Path, identity: RunIdentity, overwrite: bool, progress: Progress, names: Sequence[str]
) -> Iterator[Path]:
    def check_existing_result() -> None:
        if not (overwrite or _is_available_for(directory, identity)):
            raise DirectoryTakenError(
                f"{directory} contains the result of a different run. Choose another --out, or pass --overwrite."
            )

    check_existing_result()
    existing_path = next(filter(os.path.lexists, (directory.absolute(), *directory.absolute().parents)))
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
        raise InputError(f"{existing_path} is not a writable directory. Choose another --out.")
    lock = filelock.FileLock(directory / _LOCK_NAME)  # the operating system releases it if the process dies
    with translate_write_errors(directory):
        while not _try_acquire(lock):
            if _is_other_run_active(directory, identity):
                raise DirectoryTakenError(
                    f"Another command is writing to {directory}. Wait for it, or choose another --out."
                )
            progress(f"Waiting for the same command, which is writing to {directory}", 0, 1)
    try:
        check_existing_result()
        owned_files = OwnedFiles(directory, identity.command, (RESULT_NAME, REPORT_NAME, *names))
        owned_files.check_replaceable(overwrite)
        for parent in {(directory / name).parent for name in (RESULT_NAME, *names)}:
            remove_temporary_files(parent)
        if identity.is_shareable:
            _prepare_for_sharing(directory, identity, owned_files)
        write_atomically(directory / _RUNNING_NAME, msgspec.json.encode(identity))
        yield directory
    finally:
        (directory / _RUNNING_NAME).unlink(missing_ok=True)
        lock.release()


def get_private_directory(directory: Path) -> Path:
    """Return the path in the user cache for a shareable run's caches, which contain samples and prompts."""
    return get_cache_directory("shareable-runs") / hash_bytes(os.fsencode(directory.resolve()))


def _prepare_for_sharing(directory: Path, identity: RunIdentity, owned_files: OwnedFiles) -> None:
    """Move a previous run's cache out of `directory`; raise if other data of that run would remain."""
    try:
        previous = read_result_as(RunIdentity, directory)
    except InputError:
        previous = identity
    has_other_data = previous.command != identity.command or previous.command in _COMMANDS_WITH_MODELS
    if owned_files.list_leftovers() or (has_other_data and not previous.is_shareable):
        raise DirectoryTakenError(
            f"{directory} contains files of a previous run that are not shareable. Choose another --out."
        )
    private_cache = get_private_directory(directory) / CACHE_DIRECTORY_NAME
    for entry in sorted((directory / CACHE_DIRECTORY_NAME).glob("*")):
        if _CACHE_NAME_PATTERN.fullmatch(entry.name):
            with translate_write_errors(private_cache):
                private_cache.mkdir(parents=True, exist_ok=True)
                remove_path(private_cache / entry.name)
                shutil.move(entry, private_cache)


def _try_acquire(lock: filelock.BaseFileLock) -> bool:
    with suppress(filelock.Timeout):
        lock.acquire(timeout=0.3)
    return lock.is_locked


def _is_other_run_active(directory: Path, identity: RunIdentity) -> bool:
    try:
        return not read_result_as(RunIdentity, directory / _RUNNING_NAME).is_same_run(identity)
    except InputError:  # the lock's holder is starting or finishing
        return False


def _is_available_for(directory: Path, identity: RunIdentity) -> bool:
    try:
        return read_result_as(RunIdentity, directory).is_same_run(identity)
    except InputError:  # no result.json, or an unreadable one, which OwnedFiles checks
        return True
