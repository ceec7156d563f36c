"""`byrote sweep`."""

__lazy_modules__ = [
    "byrote.api.results",
    "byrote.models.deployment",
    "byrote.report",
    "byrote.tasks.sweep.options",
    "byrote.tasks.sweep.results",
    "byrote.tasks.sweep.workflow",
]

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from byrote.api.results import run_and_save
from byrote.cli import options as common
from byrote.cli.terminal import VERDICT_STYLES, print_line, print_notes, print_report_path, print_table, show_progress
from byrote.models.deployment import Deployment
from byrote.report import messages
from byrote.tasks.sweep.options import LoadOptions, SweepOptions
from byrote.tasks.sweep.results import SweepResult
from byrote.tasks.sweep.workflow import Sweep


class FailCondition(StrEnum):
    no_recommendation = "no-recommendation"
    copying = "copying"


@common.add_model_options(
    base="The model that the run started from. Defaults to the one that the run records.",
    lora="A LoRA that was merged into the base model before the run.",
    lora_scale="Strength of each checkpoint's adapter, as in deployment.",
    prediction_type="epsilon, v_prediction or sample, as in training.",
)
def sweep(
    run: Annotated[Path, typer.Argument(help="A training script's output directory, a lab run, or samples by step.")],
    train: Annotated[Path | None, typer.Option(help="The training set. Optional only for a lab run.")] = None,
    holdout: common.Holdout = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A prompt to sample instead of the captions. Repeatable.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(help="Trigger word or instance prompt.", show_default="the one that the run records")
    ] = None,
    captions: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Name of the caption column in the metadata.", show_default="text"),
    ] = None,
    groups: common.Groups = None,
    tolerance: Annotated[
        float, typer.Option(help="Maximum fraction of samples attributable to training items.")
    ] = 0.10,
    samples: Annotated[
        int | None, typer.Option(help="Samples that confirm a checkpoint.", show_default="depends on the split")
    ] = None,
    first_look: Annotated[
        int | None, typer.Option(help="Samples that screen each checkpoint.", show_default="250")
    ] = None,
    loss_items: Annotated[int, typer.Option(help="Maximum items per split on which losses are computed.")] = 1_000,
    ema: Annotated[bool, typer.Option(help="Use the EMA weights of checkpoints that have them.")] = True,
    space: common.Space = "auto",
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None, typer.Option(case_sensitive=False, help="Exit with status 1 on this condition.")
    ] = None,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
    **model_options: Any,
) -> None:
    """Recommend the best checkpoint within a memorization tolerance. An interrupted sweep resumes."""
    options = SweepOptions(
        tolerance=tolerance,
        samples=samples,
        first_look=first_look,
        loss_items=loss_items,
        steps=model_options.pop("steps"),
        guidance=model_options.pop("guidance"),
        prompt=prompt or (),
        trigger=trigger,
        captions=captions,
        groups=groups,
        space=space,
        seed=seed,
        shareable=shareable,
    )
    deployment = Deployment(*map(model_options.pop, Deployment._fields))
    load_options = LoadOptions(ema=ema, deployment=deployment, **model_options)
    output_directory = common.choose_output_directory("sweep", out)
    with show_progress() as progress:
        job = Sweep(run, train, holdout, load_options, options, progress)
        if job.evaluator.model_evaluator:
            print_line(f"{messages.describe_generation(job.identity.settings)} Set what deployment changes.", wrap=True)
        result = run_and_save(job.identity, job.run, output_directory, overwrite, progress)
    print_sweep_summary(result)
    print_report_path(output_directory, "" if shareable else " (it contains training data)")
    is_triggered = {
        FailCondition.no_recommendation: result.recommended_step is None,
        FailCondition.copying: any(checkpoint.verdict == "copying" for checkpoint in result.checkpoints),
    }
    if fail_on and is_triggered[fail_on]:
        raise typer.Exit(1)


def print_sweep_summary(result: SweepResult) -> None:
    print_table(messages.build_sweep_table(result))
    if messages.count_verdicts(result, "biased"):
        print_line(messages.BIASED_DEFINITION, wrap=True)
    print_line(messages.format_sweep_headline(result), f"bold {VERDICT_STYLES[messages.get_sweep_style(result)]}")
    print_line(result.reason, wrap=True)
    for checkpoint in result.checkpoints:
        if checkpoint.flaw and checkpoint.flaw not in result.reason:
            print_line(f"  {'Failure':<18}{checkpoint.name}: {checkpoint.flaw}")
    for description in result.skipped:
        print_line(f"  {'Not measured':<18}{description}")
    print_notes(result.notes)
