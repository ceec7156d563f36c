"""`byrote scan`."""

__lazy_modules__ = ["byrote.report", "byrote.tasks.scan.results"]

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_notes, print_report_path, print_table, show_progress
from byrote.errors import InputError
from byrote.report import prompt_messages
from byrote.tasks.scan.results import SCORES_NAME, ScanResult

_MAX_DISPLAYED_PROMPTS = 10
_MAX_PROMPT_LENGTH = 80


class FailCondition(StrEnum):
    flagged = "flagged"
    confirmed = "confirmed"


@common.add_model_options()
def scan(
    model: common.Model,
    prompts: Annotated[Path, typer.Argument(help="Lines of text, CSV, JSON, JSON Lines, Parquet, or testbed.")],
    benign: common.Benign = None,
    calibration: common.StoredCalibration = None,
    detector: common.DetectorName = None,
    rate: common.Rate = 0.01,
    column: common.Column = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Label column: 1 for memorized, 0 for benign.", show_default="memorized"),
    ] = None,
    all_memorized: Annotated[
        bool,
        typer.Option(
            "--all-memorized",
            help="Label all PROMPTS as memorized, and measure the detector's accuracy against --benign.",
        ),
    ] = False,
    pictures: Annotated[
        int, typer.Option(min=0, help="Generate four images each for this many top-scoring prompts.")
    ] = 0,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Generate images for each flagged prompt, to see what it repeats.")
    ] = False,
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None,
        typer.Option(case_sensitive=False, help="Exit with status 1 if any prompt has this status."),
    ] = None,
    seed: common.CalibratedSeed = None,
    overwrite: common.Overwrite = False,
    **model_options: Any,
) -> None:
    """Find prompts that reproduce training images. No training data is required. An interrupted scan resumes."""
    if labels and all_memorized:
        raise InputError("--labels and --all-memorized are mutually exclusive. Omit one of them.")
    if fail_on == "confirmed" and not confirm:
        raise InputError("--fail-on confirmed requires --confirm. Pass both.")
    output_directory = common.choose_output_directory("scan", out)
    with show_progress() as progress:
        result = byrote.scan(
            model, prompts, benign, calibration=calibration, detector=detector, rate=rate, seed=seed, column=column,
            labels=all_memorized or labels, pictures=pictures, confirm=confirm, progress=progress,
            out=output_directory, shareable=shareable, overwrite=overwrite, **model_options,
        )  # fmt: skip
    print_scan_summary(result)
    print_report_path(output_directory, f"; all scores: {Path(output_directory, SCORES_NAME)}")
    if fail_on and (result.n_confirmed if fail_on == "confirmed" else result.n_flagged):
        raise typer.Exit(1)


def print_scan_summary(result: ScanResult) -> None:
    top_prompts = [result.prompts[index] for index in result.rank_prompts()[:_MAX_DISPLAYED_PROMPTS]]
    rows = [
        [
            f"{row.score:.4g}",
            f"{row.p_value:.3g}",
            prompt_messages.format_flags(row),
            prompt_messages.truncate_text(row.prompt, _MAX_PROMPT_LENGTH),
        ]
        for row in top_prompts
    ]
    print_table([["Score", "p", "", "Top-scoring prompts"], *rows])
    print_line(prompt_messages.format_scan_headline(result), "bold red" if result.n_flagged else "bold")
    print_line(prompt_messages.describe_false_positive_rate(result), wrap=True)
    print_line(prompt_messages.describe_rate_assumption(result.calibration), wrap=True)
    print_line(result.caveat, wrap=True)
    for name, value in prompt_messages.list_accuracy_metrics(result):
        print_line(f"  {name:<18}{value}")
    print_notes(result.notes)
