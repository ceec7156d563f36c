"""`byrote generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import print_line, print_report_path, show_progress


@common.add_model_options()
def generate(
    model: common.Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT...", help="Quoted prompts, or prompt files. None for DDPM.")
    ] = None,
    count: Annotated[int, typer.Option(help="Samples per prompt.")] = 1,
    column: common.Column = None,
    out: common.Out = None,
    shareable: common.Shareable = False,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
    **model_options: Any,
) -> None:
    """Generate images as the pipeline serves them, for audit and filter. An interrupted run resumes."""
    output_directory = common.choose_output_directory("generate", out)
    with show_progress() as progress:
        result = byrote.generate(
            model, common.parse_prompts(prompts) if prompts else None, out=output_directory, count=count, column=column,
            seed=seed, shareable=shareable, overwrite=overwrite, progress=progress, **model_options,
        )  # fmt: skip
    print_line(f"{result.n_images:,} images: {Path(output_directory, result.images)}", "bold")
    print_report_path(output_directory)
