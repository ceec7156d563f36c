"""`byrote filter`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import VERDICT_STYLES, print_line, print_notes, print_report_path, show_progress


class FailCondition(StrEnum):
    copies = "copies"


def filter_samples(
    train: Annotated[Path, typer.Option(help="The training set: images, an array, a table or lines of text.")],
    generated: Annotated[Path, typer.Option(help="The model's samples.")],
    holdout: common.Holdout = None,
    groups: common.Groups = None,
    space: common.Space = "auto",
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None, typer.Option(case_sensitive=False, help="Exit with status 1 if any sample is a copy.")
    ] = None,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Write the samples that do not copy training data.

    They keep their format. samples.csv has the match of every sample. No input file is modified.
    """
    output_directory = common.choose_output_directory("filter", out)
    with show_progress() as progress:
        result = byrote.filter(
            train,
            generated,
            holdout,
            groups=groups,
            space=space,
            seed=seed,
            shareable=shareable,
            out=output_directory,
            overwrite=overwrite,
            progress=progress,
        )
    print_line(f"Removed {result.n_removed:,} of {result.n_generated:,} samples as copies.", "bold")
    print_line(f"  {'Kept':<18}{Path(output_directory, result.kept)} ({result.n_kept:,} samples)")
    print_line(f"  {'Audit verdict':<18}{result.verdict}", VERDICT_STYLES[result.verdict])
    print_notes(result.notes)
    print_line("Filtering does not make a model safe: a model that copies also leaks what no matcher detects.")
    if shareable:
        print_line(f"result.json, report.html and samples.csv are shareable. {result.kept} contains your samples.")
    print_report_path(output_directory, "" if shareable else " (it contains training data)")
    if fail_on and result.n_removed:
        raise typer.Exit(1)
