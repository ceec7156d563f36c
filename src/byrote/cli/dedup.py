"""`byrote dedup`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_notes, print_report_path, show_progress


class FailCondition(StrEnum):
    duplicates = "duplicates"


def dedup(
    path: Annotated[Path, typer.Argument(help="The training set: images, an array, a table or lines of text.")],
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None, typer.Option(case_sensitive=False, help="Exit with status 1 if any item is a duplicate.")
    ] = None,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a training set without its duplicates.

    Images are linked, with their captions. groups.csv has the group of every item. No input file is modified.
    """
    output_directory = common.choose_output_directory("dedup", out)
    with show_progress() as progress:
        result = byrote.dedup(
            path, output_directory, seed=seed, shareable=shareable, overwrite=overwrite, progress=progress
        )
    print_line(f"Removed {result.n_removed:,} of {result.n_items:,} items as duplicates.", "bold")
    print_line(f"  {'Deduplicated':<18}{Path(output_directory, result.deduplicated)} ({result.n_groups:,} items)")
    print_notes(result.notes)
    if shareable:
        print_line(f"result.json, report.html and groups.csv are shareable. {result.deduplicated} contains your data.")
    print_report_path(output_directory, "" if shareable else " (it contains training data)")
    if fail_on and result.n_removed:
        raise typer.Exit(1)
