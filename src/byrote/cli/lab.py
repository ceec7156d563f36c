"""`byrote lab`."""

__lazy_modules__ = [
    "byrote.api.results",
    "byrote.lab.experiment",
    "byrote.lab.geometry_lab",
    "byrote.lab.results",
    "byrote.lab.testbed.build",
    "byrote.lab.toy_experiment",
    "byrote.lab.trained_experiments",
    "byrote.models.load",
    "byrote.report",
    "byrote.runtime.results",
]

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from rich.filesize import decimal as format_file_size

from byrote.api.results import run_and_save
from byrote.cli import options as common
from byrote.cli.options import Command, Out, Overwrite, Seed, Shareable, choose_output_directory
from byrote.cli.terminal import print_line, print_report_path, print_table, show_progress
from byrote.lab.experiment import Experiment
from byrote.lab.geometry_lab import GeometryLab
from byrote.lab.results import LabResult, TestbedResult
from byrote.lab.settings import FASHION, GEOMETRY, GRAMMAR, TOY, choose_settings
from byrote.lab.testbed.build import build_testbed, make_testbed_identity
from byrote.lab.toy_experiment import ToyExperiment
from byrote.lab.trained_experiments import FashionExperiment, GrammarExperiment
from byrote.models.load import load
from byrote.report import messages, prompt_messages
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity, mark_shareable

lab = typer.Typer(no_args_is_help=True, help="Run experiments with known ground truth.")


class PresetName(StrEnum):
    quick = "quick"
    paper = "paper"


Preset = Annotated[PresetName, typer.Option(help="Default values for all size options.")]
Data = Annotated[
    Path | None,
    typer.Option(
        help="Directory of Fashion-MNIST's IDX files, or of the cifar10 testbed's images.",
        show_default="for Fashion-MNIST, Debian's package or a download",
    ),
]


def _register_with_sizes(presets: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Make a decorator that registers a command with one option per settings field, received as `**sizes`."""
    annotations: dict[str, Any] = {}
    for field in fields(presets["paper"]):
        quick, paper = (getattr(presets[name], field.name) or "no" for name in PresetName)
        default_text = str(quick) if quick == paper else f"{quick}; paper: {paper}"
        option = typer.Option(help=field.metadata["help"], show_default=default_text)
        value_type: Any = field.type
        annotations[field.name] = Annotated[value_type | None, option]
    return lambda command: lab.command()(common.expand_keywords(command, annotations))


@_register_with_sizes(TOY)
def toy(
    preset: Preset = PresetName.quick,
    out: Out = None,
    seed: Seed = 0,
    shareable: Shareable = False,
    overwrite: Overwrite = False,
    **sizes: Any,
) -> None:
    """Test whether a tunable model memorizes before its lowest test loss. An interrupted run resumes."""
    _run_experiment(ToyExperiment(choose_settings(TOY, preset, sizes), seed), out, shareable, overwrite)


@_register_with_sizes(GRAMMAR)
def grammar(
    preset: Preset = PresetName.quick,
    out: Out = None,
    seed: Seed = 0,
    shareable: Shareable = False,
    overwrite: Overwrite = False,
    **sizes: Any,
) -> None:
    """Train transformers on a grammar whose exact denoiser is known. An interrupted run resumes."""
    _run_experiment(GrammarExperiment(choose_settings(GRAMMAR, preset, sizes), seed), out, shareable, overwrite)


@_register_with_sizes(FASHION)
def fashion(
    preset: Preset = PresetName.quick,
    data: Data = None,
    out: Out = None,
    seed: Seed = 0,
    shareable: Shareable = False,
    overwrite: Overwrite = False,
    **sizes: Any,
) -> None:
    """Train transformers on quantized Fashion-MNIST. An interrupted run resumes."""
    _run_experiment(FashionExperiment(choose_settings(FASHION, preset, sizes), seed, data), out, shareable, overwrite)


@_register_with_sizes(GEOMETRY)
def geometry(
    model: common.Model = "testbed",
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="Prompts with a label column `memorized`. With --benign, all count as memorized.",
            show_default="the testbed's",
        ),
    ] = None,
    benign: Annotated[Path | None, typer.Option(help="Prompts that the model has not memorized.")] = None,
    preset: Preset = PresetName.quick,
    data: Data = None,
    lora: common.Lora = None,
    base: common.Base = None,
    device: common.Device = None,
    out: Out = None,
    seed: Seed = 0,
    shareable: Shareable = False,
    overwrite: Overwrite = False,
    **sizes: Any,
) -> None:
    """Reproduce "Tracking Memorization Geometry" on labeled prompts. An interrupted run resumes."""
    output_directory = choose_output_directory("lab", out)
    with show_progress() as progress:
        settings = choose_settings(GEOMETRY, preset, sizes)
        job = GeometryLab(load(model, lora=lora, base=base, device=device), prompts, benign, settings, seed, data)
        result = _run_and_save(
            job.identity,
            lambda cache_directory: job.run(cache_directory, progress),
            output_directory,
            shareable,
            overwrite,
            progress,
        )
    print_table(prompt_messages.build_detector_table(result))
    if result.mitigation:
        print_line()
        print_table(prompt_messages.build_outcome_table(result.mitigation))
    print_report_path(output_directory)


@lab.command()
def testbed(
    dataset: Annotated[
        str, typer.Option(help="fashion, or cifar10, which has templates and needs --data.")
    ] = "fashion",
    steps: Annotated[int | None, typer.Option(help="Training steps.", show_default="8000, or 5000 for cifar10")] = None,
    data: Data = None,
    out: Out = None,
    seed: Seed = 0,
    shareable: Shareable = False,
    overwrite: Overwrite = False,
) -> None:
    """Train and label a testbed, which is a small text-to-image model. An interrupted run resumes."""
    output_directory = choose_output_directory("lab", out)
    with show_progress() as progress:

        def train_testbed(cache_directory: Path) -> TestbedResult:
            return build_testbed(
                output_directory,
                dataset=dataset,
                seed=seed,
                steps=steps,
                data=data,
                cache_directory=cache_directory,
                overwrite=overwrite,
                progress=progress,
            )

        result = _run_and_save(
            make_testbed_identity(seed, steps, dataset),
            train_testbed,
            output_directory,
            shareable,
            overwrite,
            progress,
            ["model"],
        )
    print_table(prompt_messages.build_testbed_table(result))
    print_line(f"Model: {Path(output_directory, 'model')}")
    print_report_path(output_directory)


def _run_and_save[Result: RunIdentity](
    identity: RunIdentity,
    compute_result: Callable[[Path], Result],
    out: os.PathLike[str],
    shareable: bool,
    overwrite: bool,
    progress: Progress,
    file_names: Sequence[str] = (),
) -> Result:
    identity = mark_shareable(identity, shareable)
    return run_and_save(
        identity,
        lambda context: mark_shareable(compute_result(cast(Path, context.directory)), shareable),
        out,
        overwrite,
        progress,
        file_names,
    )


def _run_experiment(experiment: Experiment, out: Path | None, shareable: bool, overwrite: bool) -> None:
    def compute_result(cache_directory: Path) -> LabResult:
        device = "CPU" if experiment.device == "cpu" else "GPU"
        duration = messages.format_duration(experiment.estimate_seconds(cache_directory))
        print_line(f"This will take about {duration} on the {device}.")
        if byte_count := experiment.compute_checkpoint_bytes():
            print_line(
                f"Checkpoints ({format_file_size(byte_count)} in total) are written to {cache_directory}. "
                "Repeat the command to resume after an interruption."
            )
        for deviation in messages.list_lab_deviations(experiment.identity.settings):
            print_line(deviation, wrap=True)
        return experiment.run(cache_directory, progress)

    output_directory = choose_output_directory("lab", out)
    with show_progress() as progress:
        result = _run_and_save(experiment.identity, compute_result, output_directory, shareable, overwrite, progress)
    print_line(messages.format_lab_finding(result), "bold", wrap=True)
    for label, position in (
        ("Memorization from", result.bias_onset_at),
        ("Lowest overlap KL", result.overlap_kl_min_at),
        ("Lowest test loss", result.test_loss_min_at),
    ):
        print_line(f"  {label:<19}" + ("none" if position is None else f"{result.axis} {position:,g}"))
    print_report_path(output_directory)
