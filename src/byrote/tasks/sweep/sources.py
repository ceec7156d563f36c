"""The checkpoints of a run, and runs that consist of sample sets by step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from byrote.data.reading import read_samples
from byrote.data.samples import Note, escape_surrogates
from byrote.errors import InputError
from byrote.runtime.hashes import hash_files
from byrote.tasks.sweep.candidates import LazyCheckpoint, translate_checkpoint_errors
from byrote.tasks.sweep.trainer_files import (
    Ignored,
    find_sample_images,
    list_entries,
    make_duplicate_error,
    number_entries,
)

if TYPE_CHECKING:
    from byrote.tasks.sweep.model_evaluation import ModelEvaluator


@dataclass
class CheckpointSource:
    examples: Sequence[Callable[[], Any]]  # open a model or a sample set; at least one must be usable
    candidates: Callable[["ModelEvaluator | None"], list[LazyCheckpoint]]  # in step order
    base: LazyCheckpoint | None = None
    skipped: dict[int, tuple[str, str]] = field(default_factory=dict)  # by step: the name and the cause
    notes: list[Note] = field(default_factory=list)
    train: Path | None = None  # set if the run stores its own data
    holdout: Path | None = None
    trigger: str | None = None  # the trigger word or the instance prompt that the run records


def describe_skipped(skipped: Mapping[int, tuple[str, str]]) -> list[str]:
    return [f"{name}: {cause}" for name, cause in skipped.values()]


def make_ignored_notes(ignored: Ignored) -> list[Note]:
    return [Note(reason, tuple(map(escape_surrogates, names))) for reason, names in ignored.items() if names]


def open_sample_files(directory: Path, space: str) -> CheckpointSource:
    """Open the images that a trainer sampled, or else one file or directory of samples per step."""
    trainer_samples, ignored = find_sample_images(directory)
    groups: dict[str, tuple[int, Any]] = dict(trainer_samples)
    if not groups:
        entries, paths_by_step = list_entries(directory), dict[int, Path]()
        for entry, step in sorted(number_entries(entries).items(), key=lambda pair: pair[1]):
            if paths_by_step.setdefault(step, entry) != entry:
                raise make_duplicate_error(paths_by_step[step], entry, step)
        groups = {entry.name: (step, entry) for step, entry in paths_by_step.items()}
        other_names = [entry.name for entry in entries if entry.name not in groups]
        ignored = {"Entries without a step number in their name were ignored": other_names}
    if not groups:
        raise InputError(
            f"{directory} contains no checkpoints. Pass a directory of checkpoints named like checkpoint-500/, or of "
            "samples named like step-500.npy."
        )

    def read_entry(entry: Path | list[Path]) -> Any:
        with translate_checkpoint_errors():
            return read_samples(entry, "generated", space)

    def list_files(entry: Path | list[Path]) -> list[Path]:
        return (
            entry if isinstance(entry, list) else sorted(file for file in (entry, *entry.rglob("*")) if file.is_file())
        )

    def hash_entry(entry: Path | list[Path]) -> str:
        try:
            return hash_files(list_files(entry))
        except OSError:  # reading the samples will report the cause
            return ""

    candidates = [
        LazyCheckpoint(step, escape_surrogates(name), hash_entry(entry), partial(read_entry, entry))
        for name, (step, entry) in groups.items()
    ]
    return CheckpointSource(
        [checkpoint.open for checkpoint in candidates], lambda _: candidates, notes=make_ignored_notes(ignored)
    )
