"""`byrote split`."""

__lazy_modules__ = ["byrote.report.messages"]

from pathlib import Path
from typing import Annotated

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_notes, show_progress
from byrote.report.messages import list_split_advice


def split(
    path: Annotated[Path, typer.Argument(help="The whole data set: images, an array, a table or lines of text.")],
    groups: common.Groups = None,
    holdout_share: Annotated[
        float | None,
        typer.Option(
            help="Fraction of the groups to hold out.", show_default="the minimum that a sweep needs, up to 0.5"
        ),
    ] = None,
    out: common.Out = None,
    shareable: common.Shareable = False,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Split data at random into a training set and a holdout. Run it before training. No input file is moved."""
    output_directory = common.choose_output_directory("split", out)
    with show_progress() as progress:
        result = byrote.split(
            path,
            output_directory,
            groups=groups,
            holdout_share=holdout_share,
            seed=seed,
            shareable=shareable,
            overwrite=overwrite,
            progress=progress,
        )
    print_line(f"  {'Train':<18}{Path(output_directory, result.train)} ({result.n_train:,} items)")
    print_line(f"  {'Holdout':<18}{Path(output_directory, result.holdout)} ({result.n_holdout:,} items)")
    print_line(f"  {'Groups':<18}{result.n_groups:,}")
    print_line(f"  {'Duplicates':<18}{result.n_duplicates:,}, kept with their originals")
    print_notes(result.notes)
    for advice in list_split_advice(result):
        print_line(advice, wrap=True)
    if shareable:
        print_line("result.json and report.html are shareable. The two splits in the same directory contain your data.")
