"""`byrote mitigate`."""

__lazy_modules__ = ["byrote.report"]

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_report_path, show_progress
from byrote.report import prompt_messages

_STATUS_STYLES = {"verified": "green", "unverified": "yellow", "failed": "red", "unflagged": ""}


class FailCondition(StrEnum):
    failed = "failed"
    unverified = "unverified"


@common.add_model_options()
def mitigate(
    model: common.Model,
    prompts: common.Prompts,
    benign: common.Benign = None,
    column: common.Column = None,
    calibration: common.StoredCalibration = None,
    detector: common.DetectorName = None,
    rate: common.Rate = 0.01,
    train: Annotated[
        Path | None, typer.Option(help="Training images, which a mitigated prompt must not generate either.")
    ] = None,
    verify: Annotated[bool, typer.Option(help="Generate images to verify each mitigation.")] = True,
    samples: Annotated[int, typer.Option(help="Images per verification.")] = 8,
    strength: Annotated[
        float, typer.Option(help="Weight (lambda) of the score relative to the embedding's change.")
    ] = 2.0,
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None,
        typer.Option(case_sensitive=False, help="Exit with status 1 on this status or on any failure."),
    ] = None,
    seed: common.CalibratedSeed = None,
    overwrite: common.Overwrite = False,
    **model_options: Any,
) -> None:
    """Optimize the embeddings of memorized prompts. They keep their meaning but no longer generate the copy."""
    output_directory = common.choose_output_directory("mitigate", out)
    with show_progress() as progress:
        result = byrote.mitigate(
            model, common.parse_prompts(prompts), benign, column=column, shareable=shareable,
            calibration=calibration, detector=detector, rate=rate, seed=seed, train=train,
            verify=verify, samples=samples, strength=strength, progress=progress,
            out=output_directory, overwrite=overwrite, **model_options,
        )  # fmt: skip
    for mitigated in result.prompts:
        print_line(mitigated.prompt, "bold")
        print_line(f"  {mitigated.status:<12}{mitigated.reason}", _STATUS_STYLES[mitigated.status])
        if trigger_words := prompt_messages.list_trigger_words(mitigated):
            print_line(f"  {'triggers':<12}{', '.join(trigger_words)}")
        if mitigated.deleted_words:
            print_line(f"  {'deleted':<12}{', '.join(mitigated.deleted_words)}")
        if mitigated.file and not shareable:
            print_line(f"  {'saved':<12}{Path(output_directory, mitigated.file)}")
    print_line(prompt_messages.format_mitigation_headline(result), "bold")
    assumption = prompt_messages.describe_rate_assumption(result.calibration)
    print_line(f"Prompts are flagged at a false-positive rate of {100 * rate:g}%. {assumption}", wrap=True)
    print_report_path(output_directory)
    if fail_on and any(mitigated.status in ("failed", fail_on) for mitigated in result.prompts):
        raise typer.Exit(1)
