"""`byrote.track`."""

from typing import Any

import torch

from byrote.api.results import run_and_save
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.models.load import defer_load
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.track.results import TrackResult
from byrote.tasks.track.workflow import Track


def track(
    model: Any,
    prompts: Any,
    benign: Any = None,
    *,
    column: str | None = None,
    band: int = 32,
    pairs: int = 4,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
    shareable: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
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
) -> TrackResult:
    """Measure the curvature and magnitude of prompts during generation, and compare them with benign prompts.

    Args:
        model: A pipeline, a `Denoiser`, or a name or path that `byrote.load` accepts.
        prompts: A string, a list of strings, a data frame, or the `Path` of a prompt file. At most 200 prompts.
        benign: Non-memorized prompts for the reference band. Defaults to a bundled list.
        column: Name of the prompt column in tabular input. Defaults to "prompt", "caption" or "text".
        band: Number of benign prompts that are sampled for the band, at least 5.
        pairs: Number of direction pairs per curvature estimate, at least 2.
        steps: Sampler steps, as in deployment. Defaults to the model's.
        guidance: Guidance scale, as in deployment. Defaults to the model's.
        seed: Random seed.
        shareable: Omit prompts, images and file names from the result.
        out: Output directory for result.json and report.html. If None, nothing is saved.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.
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

    Returns:
        Each prompt's curves and the benign percentiles, with one value for each timestep in `steps`.

    Raises:
        InputError: An argument is invalid, or `out` cannot be written or holds a different run.
        MissingCapabilityError: The model lacks a required capability, such as a text encoder.

    Example:
        >>> import byrote
        >>> result = byrote.track("testbed", "a dark coat", band=5, steps=4)
        >>> len(result.prompts[0].curvature) == len(result.steps)
        True
    """
    deployment = Deployment(scheduler, negative_prompt, frames, lora_scale, offload, variant)
    load_model = defer_load(model, lora, base, resolution, prediction_type, device, dtype, batch_size, deployment)
    job = Track(load_model, prompts, benign, column, band, pairs, steps, guidance, seed, shareable)
    return run_and_save(job.identity, job.run, out, overwrite, progress)
