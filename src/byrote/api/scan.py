"""`byrote.scan`."""

from functools import partial
from typing import Any

import torch

from byrote.api.results import run_and_save
from byrote.geometry.calibration import CALIBRATION_NAME, Calibration
from byrote.geometry.detectors import Detector
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.models.load import defer_load
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.scan.results import SCORES_NAME, ScanResult
from byrote.tasks.scan.scorer import PromptScorer
from byrote.tasks.scan.workflow import Scan


def scan(
    model: Any,
    prompts: Any,
    benign: Any = None,
    *,
    calibration: Calibration | StrPath | None = None,
    detector: Detector | str | None = None,
    rate: float = 0.01,
    seed: int | None = None,
    column: str | None = None,
    labels: Any = None,
    pictures: int = 0,
    confirm: bool = False,
    steps: int | None = None,
    guidance: float | None = None,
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
) -> ScanResult:
    """Score prompts for memorization, and flag those above a threshold that is calibrated on benign prompts.

    No training data is required. A prompt that is not flagged may still be memorized.

    Args:
        model: A pipeline, a `Denoiser`, or a name or path that `byrote.load` accepts.
        prompts: A file, a list, a data frame or a `datasets` object, or "testbed" for the testbed's test prompts.
        benign: Non-memorized prompts that calibrate the threshold: a file, a list, a data frame or a `datasets`
            object. Up to 5% may be memorized. Defaults to a bundled list.
        calibration: A `Calibration`, or the path of a calibration.json or its directory. Excludes `benign`.
        detector: A detector or its name, such as "magnitude,level=0.2" or "module:function". Defaults to the
            calibration's detector, or else to "rollout".
        rate: Target false-positive rate on benign prompts.
        seed: Random seed. Defaults to the calibration's seed, or else to 0.
        column: Name of the prompt column in tabular input. Defaults to "prompt", "caption" or "text".
        labels: Ground truth for measuring the detector's accuracy: a column name, one label per prompt (1 for
            memorized, 0 for benign), or True if all are memorized. Defaults to the column "memorized", if present.
        pictures: Number of top-scoring prompts for which four images each are generated. Ignored if `shareable`.
        confirm: Generate eight images for each flagged prompt, and set its `confirmation` to "verbatim", "template"
            or "not confirmed".
        steps: Sampler steps for all generated images. Defaults to the model's.
        guidance: Guidance scale for all generated images. Defaults to the model's.
        shareable: Omit prompts, images and file names from the result, and save no calibration.
        out: Output directory for result.json, report.html, scores.csv and calibration.json. An interrupted scan
            resumes from it. If None, nothing is saved.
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
        Each prompt's score, p-value and flag in input order, with the threshold and the calibration.

    Raises:
        InputError: An argument is invalid, or `out` cannot be written or holds a different run.
        MissingCapabilityError: The model lacks a required capability, such as a text encoder.
        StaleCalibrationError: `calibration` is for a different model, detector or seed.

    Example:
        >>> import byrote
        >>> result = byrote.scan("testbed", ["a dark coat", "new dokan riren kiban grey slim patterned bag for sale"])
        >>> [scored.flagged for scored in result.prompts]
        [False, True]
    """
    deployment = Deployment(scheduler, negative_prompt, frames, lora_scale, offload, variant)
    load_model = defer_load(model, lora, base, resolution, prediction_type, device, dtype, batch_size, deployment)
    make_scorer = partial(PromptScorer, load_model, benign, calibration, detector, rate, seed, column)
    job = Scan(make_scorer, prompts, column, labels, pictures, confirm, steps, guidance, shareable)
    return run_and_save(job.identity, job.run, out, overwrite, progress, (SCORES_NAME, CALIBRATION_NAME))
