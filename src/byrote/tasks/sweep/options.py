"""The options that `byrote.sweep` and `byrote.Monitor` share."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from byrote.errors import InputError
from byrote.models.deployment import Deployment, Resolution

MAX_SAMPLE_COUNT = 1_000_000


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The keyword options of `byrote.sweep` and `byrote.Monitor`.

    Attributes:
        tolerance: Limit on the excess, the fraction of samples attributable to training items. A checkpoint qualifies
            only if its upper confidence bound is below this. Between 0 and 1.
        samples: Number of samples that confirm a checkpoint. The default depends on the split and on `tolerance`: it is
            1,000 to 20,000, and without a holdout 200 for a fine-tune on images, or else 100.
        first_look: Number of samples that screen every checkpoint. The default is min(250, `samples`), and `samples`
            without a holdout.
        loss_items: Maximum number of items per split on which losses are computed.
        steps: Number of sampler steps. The default is the model's.
        guidance: Guidance scale. The default is the model's.
        prompt: One or more prompts to sample with, instead of the captions.
        captions: A metadata column name, or (train_captions, holdout_captions) with one caption per item.
        conditions: (train_conditions, holdout_conditions) for a network that is conditioned on tensors: two dicts with
            the same keys, whose values have one row per item.
        groups: A column name, a regular expression over file paths, or (train_ids, holdout_ids).
        space: The feature space, as in `byrote.audit`.
        seed: Seed of all random choices.
        shareable: Whether to exclude the user's data from the result.
        trigger: The trigger word or the instance prompt. It is the caption of images that have none, and replaces
            `[trigger]` in the others. A sweep defaults to the one that the run records.

    Raises:
        InputError: If `tolerance` is not between 0 and 1, a count is outside 1 to 1,000,000, or `guidance` is not
            finite.

    Example:
        >>> SweepOptions(tolerance=0.05, prompt="a photo of a dog").prompts
        ['a photo of a dog']
    """

    tolerance: float = 0.10
    samples: int | None = None
    first_look: int | None = None
    loss_items: int = 1_000
    steps: int | None = None
    guidance: float | None = None
    prompt: str | Sequence[str] = ()
    captions: str | Sequence[Sequence[str]] | None = None
    conditions: Sequence[dict[str, Any]] | None = None
    groups: str | Sequence[Sequence[object]] | None = None
    space: str = "auto"
    seed: int = 0
    shareable: bool = False
    trigger: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise InputError(f"tolerance must be between 0 and 1, such as 0.1, got {self.tolerance}.")
        for name in ("samples", "first_look", "loss_items", "steps"):
            if (count := getattr(self, name)) is not None and not 1 <= count <= MAX_SAMPLE_COUNT:
                raise InputError(f"{name} must be from 1 to {MAX_SAMPLE_COUNT:,}, got {count}.")
        if self.guidance is not None and not math.isfinite(self.guidance):
            raise InputError(f"guidance must be a finite number, got {self.guidance}.")

    @property
    def prompts(self) -> list[str]:
        """The value of `prompt` as a list."""
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt)


@dataclass(frozen=True)
class LoadOptions:
    """Options for loading a run's checkpoints as models. All but `ema` are as in `byrote.load`."""

    base: Any = None
    lora: str | os.PathLike[str] | None = None
    ema: bool = True
    resolution: Resolution | None = None
    prediction_type: str | None = None
    device: str | None = None
    batch_size: int | None = None
    dtype: Any = None
    deployment: Deployment = field(default_factory=Deployment)
