"""Options and arguments that several commands share."""

__lazy_modules__ = [
    "byrote.data.prompts",
    "byrote.models.prompt_lists",
    "byrote.models.testbed",
    "byrote.runtime.output_lock",
]

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from byrote.data.prompts import is_prompt_file_name
from byrote.features.names import SpaceName
from byrote.models.prompt_lists import is_testbed_name
from byrote.models.testbed import Testbed
from byrote.runtime.output_lock import NumberedDirectory

Command = Callable[..., None]

Out = Annotated[Path | None, typer.Option(help="Output directory.", show_default="byrote-COMMAND")]
Seed = Annotated[int, typer.Option(help="Random seed. The same seed gives the same result.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the result of a different run in --out.")]
Holdout = Annotated[Path | None, typer.Option(help="Real data that was split off at random before training.")]
Groups = Annotated[
    str | None, typer.Option(metavar="COLUMN|REGEX", help="The unit of the split, such as a patient or a video.")
]
Space = Annotated[SpaceName, typer.Option(case_sensitive=False, help="Feature space in which items are compared.")]
Shareable = Annotated[
    bool,
    typer.Option("--shareable", help="Omit images, rows, prompts, captions and file names from the output."),
]

Model = Annotated[
    str, typer.Argument(help="A Hub ID, a directory, a single checkpoint file, module:function, or testbed.")
]
Prompts = Annotated[list[str], typer.Argument(metavar="PROMPT...", help="Quoted prompts, or prompt files.")]
Column = Annotated[str | None, typer.Option(help="Name of the prompt column.", show_default="prompt, caption or text")]
Benign = Annotated[
    Path | None,
    typer.Option(
        metavar="PROMPTS", help="Non-memorized prompts that resemble the tested ones.", show_default="a bundled list"
    ),
]
StoredCalibration = Annotated[
    Path | None, typer.Option(help="A previous scan's output directory or calibration.json, instead of --benign.")
]
DetectorName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="rollout, rigidity, magnitude, sharpness, anisotropy, curvature, hybrid, or a module:function.",
        show_default="rollout",
    ),
]
Rate = Annotated[float, typer.Option(help="Target false-positive rate on benign prompts.")]
CalibratedSeed = Annotated[
    int | None, typer.Option("--seed", help="Random seed.", show_default="0, or the calibration's")
]

Lora = Annotated[str | None, typer.Option(help="File, directory or Hub ID of a LoRA or another adapter.")]
Base = Annotated[str | None, typer.Option(help="The pipeline that a single-file checkpoint was derived from.")]
Device = Annotated[str | None, typer.Option(help="Device, such as cpu or cuda:1.", show_default="a GPU if available")]
_MODEL_DEFAULT = "the model's"
# By the API's keyword.
_MODEL_OPTIONS: dict[str, Any] = {
    "steps": Annotated[int | None, typer.Option(help="Sampler steps, as in deployment.", show_default=_MODEL_DEFAULT)],
    "guidance": Annotated[
        float | None, typer.Option(help="Guidance scale, as in deployment.", show_default=_MODEL_DEFAULT)
    ],
    "scheduler": Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A diffusers scheduler, such as Euler or DPMSolverMultistep,use_karras_sigmas=true.",
            show_default=_MODEL_DEFAULT,
        ),
    ],
    "negative_prompt": Annotated[str | None, typer.Option(help="Negative prompt, as in deployment.")],
    "frames": Annotated[int | None, typer.Option(help="Frames per video.", show_default=_MODEL_DEFAULT)],
    "lora": Lora,
    "lora_scale": Annotated[float | None, typer.Option(help="Strength of the LoRA.", show_default="1")],
    "base": Base,
    "resolution": Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Image size as in deployment: 512, or 768x512.", show_default=_MODEL_DEFAULT),
    ],
    "prediction_type": Annotated[
        str | None, typer.Option(help="epsilon, v_prediction or sample.", show_default=_MODEL_DEFAULT)
    ],
    "device": Device,
    "dtype": Annotated[
        str | None, typer.Option(help="float32, float16 or bfloat16.", show_default="half precision on a GPU")
    ],
    "offload": Annotated[
        str | None, typer.Option(help="Keep only one model or one sequential layer on the GPU: model or sequential.")
    ],
    "variant": Annotated[str | None, typer.Option(help="Variant of the weight files, such as fp16.")],
    "batch_size": Annotated[
        int | None,
        typer.Option(
            help="Inputs per forward pass. It is reduced automatically if GPU memory is insufficient.",
            show_default="depends on the model's size",
        ),
    ],
}


def expand_keywords(command: Command, annotations: Mapping[str, Any]) -> Command:
    """Replace `**keywords` in the signature that Typer reads by one option per annotation, with the default None."""
    *parameters, _ = inspect.signature(command).parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def add_model_options(**help_overrides: str) -> Callable[[Command], Command]:
    """Make a decorator that declares the model options, which the command receives as `**model_options`.

    `help_overrides` maps an option's name to the help text that this command shows instead of the default.
    """
    annotations = dict(_MODEL_OPTIONS)
    for name, text in help_overrides.items():
        value_type, option = get_args(annotations[name])
        annotations[name] = Annotated[value_type, typer.Option(help=text, show_default=option.show_default)]
    return lambda command: expand_keywords(command, annotations)


def choose_output_directory(command: str, out: Path | None) -> os.PathLike[str]:
    """Return `out`, or else byrote-`command`, which gets a numeric suffix if it holds a different run."""
    return out or NumberedDirectory(f"byrote-{command}")


def parse_prompts(arguments: list[str]) -> list[str | Path]:
    """Convert the arguments that name files to paths. `testbed` expands to its test prompts, as in a scan."""
    if len(arguments) == 1 and is_testbed_name(arguments[0]):
        return Testbed().prompts("test").prompt.tolist()
    return [Path(argument) if is_prompt_file_name(argument) else argument for argument in arguments]
