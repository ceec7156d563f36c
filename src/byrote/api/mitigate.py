"""`byrote.mitigate`."""

from typing import Any

import torch

from byrote.api.results import run_and_save
from byrote.data.prompts import read_prompt_arguments
from byrote.geometry.calibration import CALIBRATION_NAME, Calibration
from byrote.geometry.detectors import Detector
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.models.load import defer_load
from byrote.runtime.cache import get_cache_directory
from byrote.runtime.context import NO_CONTEXT, RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import mark_shareable
from byrote.tasks.mitigate.requests import RequestSettings
from byrote.tasks.mitigate.results import MitigationResult, name_embedding_file
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig
from byrote.tasks.mitigate.workflow import Mitigator
from byrote.tasks.scan.scorer import PromptScorer


def mitigate(
    model: Any,
    prompts: Any,
    benign: Any = None,
    *,
    calibration: Calibration | StrPath | None = None,
    detector: Detector | str | None = None,
    rate: float = 0.01,
    seed: int | None = None,
    column: str | None = None,
    train: Any = None,
    verify: bool = True,
    explain: bool = True,
    samples: int = 8,
    strength: float = OptimizerConfig.strength,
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
) -> MitigationResult:
    """Optimize the embeddings of flagged prompts so that they no longer generate the memorized image.

    The model's weights are not changed, and neither are prompts that are not flagged.

    Args:
        model: A pipeline, a `Denoiser`, or a name or path that `byrote.load` accepts.
        prompts: A string, a list of strings, a data frame, or the `Path` of a prompt file.
        benign: Non-memorized prompts that calibrate the threshold: a file, a list, a data frame or a `datasets`
            object. Defaults to a bundled list.
        calibration: A `Calibration`, or the path of a calibration.json or its directory. Excludes `benign`.
        detector: A detector or its name, such as "magnitude,level=0.2" or "module:function". Defaults to the
            calibration's detector, or else to "rollout".
        rate: Target false-positive rate on benign prompts.
        seed: Random seed. Defaults to the calibration's seed, or else to 0.
        column: Name of the prompt column in tabular input. Defaults to "prompt", "caption" or "text".
        train: Training images, which the images of a mitigated prompt must not match. Requires `verify`.
        verify: Generate images to verify each mitigation.
        explain: Include word attributions and images from before and after the mitigation. Ignored if `shareable`.
        samples: Number of images per verification, at least 4.
        strength: Weight (lambda) of the detector's score relative to the change of the embedding.
        steps: Sampler steps, as in deployment. Defaults to the model's.
        guidance: Guidance scale, as in deployment. Defaults to the model's.
        shareable: Omit prompts and images from the result, and save no embeddings and no calibration.
        out: Output directory for result.json, report.html, calibration.json and embeddings/. If None, nothing is saved.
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
        Each prompt's status ("unflagged", "verified", "unverified" or "failed"), and the embeddings in
        `pipeline_kwargs`. That property raises `MitigationError` if any prompt failed.

    Raises:
        InputError: An argument is invalid, or `out` cannot be written or holds a different run.
        MissingCapabilityError: The model lacks a required capability, such as text embeddings.
        StaleCalibrationError: `calibration` is for a different model, detector or seed.

    Example:
        >>> import byrote
        >>> pipe = byrote.load("testbed").pipeline
        >>> result = byrote.mitigate(pipe, "new dokan riren kiban grey slim patterned bag for sale")
        >>> image = pipe(**result.pipeline_kwargs, num_inference_steps=10, guidance_scale=3).images[0]
    """
    texts = read_prompt_arguments(prompts, column)
    deployment = Deployment(scheduler, negative_prompt, frames, lora_scale, offload, variant)
    load_model = defer_load(model, lora, base, resolution, prediction_type, device, dtype, batch_size, deployment)
    scorer = PromptScorer(load_model, benign, calibration, detector, rate, seed, column)
    mitigator = Mitigator(
        scorer, train=train, verify=verify, explain=explain and not shareable, samples=samples, strength=strength,
        steps=steps, guidance=guidance, progress=progress,
    )  # fmt: skip
    identity = mitigator.make_identity(texts, mitigator.serving)

    def run_mitigation(context: RunContext) -> MitigationResult:
        # Scoring the benign prompts costs far more than one mitigation, so their scores are cached across runs.
        benign_cache = scorer.open_score_cache(RunContext(directory=get_cache_directory("benign-scores")))
        active_calibration = scorer.calibrate(benign_cache, progress, mitigator.serving)
        cache_key = identity, mitigator.explain, f"{active_calibration.anchor_score:.3g}", active_calibration.excluded
        cache = scorer.open_generation_cache(context, mitigator.serving, *cache_key) if out else NO_CONTEXT.open_cache()
        settings = RequestSettings(mitigator.serving)
        scored = mitigator.screen(texts, settings, active_calibration)
        result = mitigator.mitigate(scored, settings, active_calibration, cache, progress)
        return mark_shareable(result, shareable)

    file_names = [CALIBRATION_NAME, *map(name_embedding_file, range(1, len(texts) + 1))]
    return run_and_save(mark_shareable(identity, shareable), run_mitigation, out, overwrite, progress, file_names)
