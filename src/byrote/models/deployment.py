"""The settings with which a pipeline is loaded and served, beyond those that every Denoiser has."""

import copy
import inspect
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from byrote.errors import InputError

type Resolution = int | str | tuple[int, int]
type Offload = Literal["model", "sequential"]


class Deployment(NamedTuple):
    """The keyword arguments of `byrote.load` that describe how a pipeline is served."""

    scheduler: str | None = None
    negative_prompt: str | None = None
    frames: int | None = None
    lora_scale: float | None = None
    offload: Offload | None = None
    variant: str | None = None


def parse_resolution(resolution: Resolution) -> tuple[int, int]:
    """Parse a side length, "WIDTHxHEIGHT" or (width, height), and return (height, width)."""
    sides = resolution if isinstance(resolution, tuple | list) else re.split(r"[x*,\u00d7]", str(resolution).lower())
    if len(sides) > 2 or not all(str(side).strip().isdecimal() and int(side) for side in sides):
        raise InputError(f"resolution must be positive, such as 512 or 768x512, got {resolution!r}.")
    return int(sides[-1]), int(sides[0])


def build_scheduler(original: Any, description: str | None, prediction_type: str | None) -> Any:
    """Build the scheduler that `description` names from the configuration of `original`, or else copy `original`."""
    import diffusers

    name, *assignments = (part.strip() for part in (description or "").split(","))
    classes = {key.lower(): key for key in dir(diffusers.schedulers) if key.endswith("Scheduler")}
    stem = name.lower().removesuffix("scheduler")
    class_name = classes.get(f"{stem}scheduler") or classes.get(f"{stem}discretescheduler")
    if name and not class_name:
        raise InputError(f"diffusers has no scheduler {name!r}. Use a class name, such as DDIM or DPMSolverMultistep.")
    scheduler_class = getattr(diffusers.schedulers, class_name) if class_name else type(original)
    settings: dict[str, Any] = {}
    for key, _, value in (map(str.strip, assignment.partition("=")) for assignment in assignments):
        if key not in inspect.signature(scheduler_class).parameters:
            raise InputError(f"{scheduler_class.__name__} has no setting {key!r}. Use NAME,setting=value.")
        settings[key] = value
        with suppress(msgspec.DecodeError):
            settings[key] = msgspec.json.decode(value.lower())
    if prediction_type and "prediction_type" in original.config:
        settings["prediction_type"] = prediction_type
    if not (class_name or settings):
        return copy.deepcopy(original)
    try:
        return scheduler_class.from_config(original.config, **settings)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise InputError(f"The scheduler {description!r} cannot be built ({error}). Choose another.") from error
