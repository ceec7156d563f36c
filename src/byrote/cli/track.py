"""`byrote track`."""

__lazy_modules__ = ["byrote.report.prompt_messages"]

from typing import Annotated, Any

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_report_path, show_progress
from byrote.report.prompt_messages import format_track_finding


@common.add_model_options()
def track(
    model: common.Model,
    prompts: common.Prompts,
    benign: common.Benign = None,
    column: common.Column = None,
    band: Annotated[int, typer.Option(help="Number of benign prompts in the reference band.")] = 32,
    pairs: Annotated[int, typer.Option(help="Direction pairs per curvature estimate.")] = 4,
    out: common.Out = None,
    shareable: common.Shareable = False,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
    **model_options: Any,
) -> None:
    """Plot the curvature and magnitude of prompts during generation. Benign prompts give a reference band."""
    output_directory = common.choose_output_directory("track", out)
    with show_progress() as progress:
        result = byrote.track(
            model, common.parse_prompts(prompts), benign, column=column, shareable=shareable, band=band, pairs=pairs,
            seed=seed, progress=progress, out=output_directory, overwrite=overwrite, **model_options,
        )  # fmt: skip
    for tracked in result.prompts:
        print_line(tracked.prompt, "bold")
        print_line(f"  {format_track_finding(result, tracked)}")
    print_line(result.caveat, wrap=True)
    print_report_path(output_directory)
