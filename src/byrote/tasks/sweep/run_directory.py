"""Detection of the kind of run that a sweep is given."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from byrote.data.samples import Note
from byrote.errors import InputError
from byrote.tasks.sweep.options import LoadOptions
from byrote.tasks.sweep.sources import CheckpointSource, open_sample_files
from byrote.tasks.sweep.trainer_files import WEIGHT_SUFFIXES, find_sample_images, list_entries
from byrote.tasks.sweep.trainer_settings import read_trainer_settings


def open_run(run: Any, space: str, load_options: LoadOptions) -> CheckpointSource:
    if isinstance(run, Mapping):
        from byrote.tasks.sweep.model_sources import open_denoisers

        return open_denoisers(run)
    if not (directory := Path(run).expanduser()).is_dir():
        raise InputError(
            f"{run} is not a directory. Pass a training run's output directory, or a directory of samples by step."
        )
    entries = list_entries(directory)
    if lab_runs := [
        entry.name for entry in entries if entry.name.startswith("run-") and (entry / "train.npy").exists()
    ]:
        if not lab_runs[1:]:
            return open_run(directory / lab_runs[0], space, load_options)
        raise InputError(f"{directory} contains several lab runs. Pass one of them, such as {directory / lab_runs[0]}.")
    # ai-toolkit writes each run into a directory of its name.
    if len(entries) == 1 and (entries[0] / "config.yaml").is_file():
        return open_run(entries[0], space, load_options)
    nested_paths = (file for entry in entries for file in (entry, *entry.glob("*"), *entry.glob("*/*")))
    if not any(file.suffix.lower() in WEIGHT_SUFFIXES for file in nested_paths):
        if load_options.base is not None:
            raise InputError(
                f"{directory} contains no weights. Check the path, or omit --base for a directory of samples."
            )
        return open_sample_files(directory, space)
    settings = read_trainer_settings(directory)
    if load_options.base is None and not (directory / "model_index.json").is_file():
        load_options = replace(load_options, base=settings.find_base())
        if load_options.base is None and find_sample_images(directory)[0]:
            source = open_sample_files(directory, space)
            source.notes.append(
                Note("The base model is unknown, so only the trainer's samples were swept. Pass --base")
            )
            return source
    from byrote.tasks.sweep.model_sources import open_saved_models

    return open_saved_models(settings, load_options)
