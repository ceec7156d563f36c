"""`byrote.Scanner`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from byrote.geometry.calibration import Calibration
from byrote.geometry.detectors import Detector
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.models.load import defer_load
from byrote.runtime.context import NO_CONTEXT
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.scan.results import ScoredPrompt
from byrote.tasks.scan.scorer import PromptScorer


class Scanner:
    """A thread-safe prompt scorer that loads and calibrates the model once.

    Args:
        model: A pipeline, a `Denoiser`, or a name or path that `byrote.load` accepts.
        benign: Non-memorized prompts that calibrate the threshold: a file, a list, a data frame or a `datasets`
            object. Defaults to a bundled list.
        calibration: A `Calibration`, or the path of a calibration.json or its directory. Excludes `benign`.
        detector: A detector or its name, such as "magnitude,level=0.2" or "module:function". Defaults to the
            calibration's detector, or else to "rollout".
        rate: Target false-positive rate on benign prompts.
        seed: Random seed. Defaults to the calibration's seed, or else to 0.
        column: Name of the prompt column in tabular input. Defaults to "prompt", "caption" or "text".
        progress: Callback for the calibration, called as `progress(stage, done, total)`.
        lora: File, directory or Hub ID of a LoRA to apply to the model.
        base: The pipeline that a single-file checkpoint was derived from.
        resolution: Image size in pixels. Defaults to the model's.
        prediction_type: "epsilon", "v_prediction" or "sample". Defaults to the model's.
        device: Device to load the model on. Defaults to CUDA if available.
        dtype: Data type of the weights. Defaults to half precision on CUDA.
        batch_size: Inputs per forward pass. The default depends on the model's size.
        scheduler: A diffusers scheduler to use instead, such as "DPMSolverMultistep,use_karras_sigmas=true".
        negative_prompt: The negative prompt of every generation.
        frames: Number of frames that a video model generates.
        lora_scale: Strength of the adapter. Defaults to 1.
        offload: "model" keeps one component on the GPU at a time, and "sequential" one layer.
        variant: Variant of the weight files, such as "fp16".

    Attributes:
        calibration: The `Calibration` in use. `calibration.save(path)` stores it for reuse.

    Raises:
        InputError: An argument is invalid.
        MissingCapabilityError: The model lacks a required capability, such as a text encoder.
        StaleCalibrationError: `calibration` is for a different model, detector or seed.

    Example:
        >>> import byrote
        >>> scanner = byrote.Scanner("testbed")
        >>> scanner.score("a dark coat").flagged
        False
    """

    def __init__(
        self,
        model: Any,
        benign: Any = None,
        *,
        calibration: Calibration | StrPath | None = None,
        detector: Detector | str | None = None,
        rate: float = 0.01,
        seed: int | None = None,
        column: str | None = None,
        progress: Progress = ignore_progress,
        lora: StrPath | None = None,
        base: StrPath | None = None,
        resolution: Resolution | None = None,
        prediction_type: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        batch_size: int | None = None,
        scheduler: str | None = None,
        negative_prompt: str | None = None,
        frames: int | None = None,
        lora_scale: float | None = None,
        offload: Offload | None = None,
        variant: str | None = None,
    ) -> None:
        deployment = Deployment(scheduler, negative_prompt, frames, lora_scale, offload, variant)
        load_model = defer_load(model, lora, base, resolution, prediction_type, device, dtype, batch_size, deployment)
        self.scorer = scorer = PromptScorer(load_model, benign, calibration, detector, rate, seed, column)
        cache = scorer.open_score_cache(NO_CONTEXT) if calibration is None else NO_CONTEXT.open_cache()
        self.calibration = scorer.calibrate(cache, progress)

    def stream(self, prompts: Iterable[str]) -> Iterator[ScoredPrompt]:
        """Score prompts lazily, with at most one batch in memory.

        Args:
            prompts: Any iterable of prompts. It may be infinite.

        Returns:
            An iterator over the scored prompts, in input order.

        Raises:
            StaleCalibrationError: During iteration, if the weights or the LoRA changed since the calibration.
        """
        return self.scorer.stream(prompts, self.calibration)

    def score(self, prompt: str) -> ScoredPrompt:
        """Score one prompt.

        Args:
            prompt: The prompt text.

        Returns:
            The score, p-value and flag. A prompt that is not flagged may still be memorized.

        Raises:
            StaleCalibrationError: The weights or the LoRA changed since the calibration.
        """
        return next(self.stream([prompt]))
