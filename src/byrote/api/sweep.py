"""`byrote.sweep`."""

from collections.abc import Sequence
from typing import Any

from byrote.api.results import run_and_save
from byrote.features.names import SpaceName
from byrote.features.reference import Groups
from byrote.models.deployment import Deployment, Offload, Resolution
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.sweep.options import LoadOptions, SweepOptions
from byrote.tasks.sweep.results import SweepResult
from byrote.tasks.sweep.workflow import Sweep


def sweep(
    run: Any,
    train: Any = None,
    holdout: Any = None,
    *,
    tolerance: float = SweepOptions.tolerance,
    samples: int | None = None,
    first_look: int | None = None,
    loss_items: int = SweepOptions.loss_items,
    steps: int | None = None,
    guidance: float | None = None,
    prompt: str | Sequence[str] = (),
    trigger: str | None = None,
    captions: str | Sequence[Sequence[str]] | None = None,
    conditions: Sequence[dict[str, Any]] | None = None,
    groups: Groups = None,
    space: SpaceName = "auto",
    seed: int = 0,
    shareable: bool = False,
    base: Any = None,
    lora: StrPath | None = None,
    ema: bool = True,
    resolution: Resolution | None = None,
    prediction_type: str | None = None,
    device: str | None = None,
    dtype: Any = None,
    batch_size: int | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
    scheduler: str | None = None,
    negative_prompt: str | None = None,
    frames: int | None = None,
    lora_scale: float | None = None,
    offload: Offload | None = None,
    variant: str | None = None,
) -> SweepResult:
    """Evaluate each checkpoint of a training run, and recommend the best one whose memorization is within a tolerance.

    Checkpoints are ranked by test loss, or by overlap KL if the run consists of sample files.

    Args:
        run: A training script's output directory, a lab run, a directory of samples by step, or a dict from steps
            to `Denoiser`s.
        train: The training set, in any format that `byrote.audit` accepts. Optional only for a lab run.
        holdout: Real data that was split off at random before training. Without it, only a fine-tune on
            images gets a recommendation, by its copy rate and its fidelity.
        tolerance: A checkpoint qualifies if the upper bound of its excess, the fraction of samples attributable to
            training items, is below this value. Must be between 0 and 1.
        samples: Number of new samples that confirm a checkpoint. The default depends on the split and `tolerance`.
        first_look: Number of samples that screen each checkpoint. Defaults to 250, or `samples` without a holdout.
        loss_items: Maximum number of items per split on which losses are computed.
        steps: Sampler steps, as in deployment. Defaults to the model's.
        guidance: Guidance scale, as in deployment. Defaults to the model's.
        prompt: One or more prompts to sample instead of the captions.
        trigger: The trigger word or instance prompt of a fine-tune. Defaults to the one that the run records.
        captions: Name of the caption column in the metadata, or `(train_captions, holdout_captions)`.
        conditions: `(train_conditions, holdout_conditions)` for a network that is conditioned on tensors. Each maps
            keyword names to tensors of shape (item_count, ...).
        groups: The unit by which the data was split: a column name, a regular expression over file names, or the
            group IDs as `(train_ids, holdout_ids)`. Defaults to the groups that `byrote.split` recorded, if any.
        space: Feature space in which items are compared. "auto" selects it from the type of the data.
        seed: Random seed.
        shareable: Omit images, rows, prompts, captions and file names from the result and the output directory.
        base: The model that the run started from, in any form that `byrote.load` accepts. Defaults to the one
            that the run records.
        lora: A LoRA that was merged into `base` before the run.
        ema: Use the EMA weights of checkpoints that have them.
        resolution: Image size in pixels, as in training. Defaults to the model's.
        prediction_type: "epsilon", "v_prediction" or "sample", as in training. Defaults to the model's.
        device: Device to load the checkpoints on. Defaults to CUDA if available.
        dtype: Data type of the weights. Defaults to half precision on CUDA.
        batch_size: Inputs per forward pass. The default depends on the model's size.
        out: Output directory for result.json and report.html. A repeated call reuses the losses and samples that
            are cached there. If None, nothing is saved.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.
        scheduler: A diffusers scheduler to use instead, such as "DPMSolverMultistep,use_karras_sigmas=true".
        negative_prompt: The negative prompt of every generation.
        frames: Number of frames that a video model generates.
        lora_scale: Strength of the adapter. Defaults to 1.
        offload: "model" keeps one component on the GPU at a time, and "sequential" one layer.
        variant: Variant of the weight files, such as "fp16".

    Returns:
        The recommended step (None if no checkpoint qualifies), the reason, and each checkpoint's metrics and audit.
        Checkpoints that cannot be evaluated are listed in `skipped`.

    Raises:
        InputError: An argument is invalid, no checkpoint can be evaluated, or `out` cannot be written or holds a
            different run.

    Example:
        >>> import byrote, numpy as np, os
        >>> train, holdout, unseen = np.random.default_rng(0).standard_normal((3, 2000, 16))
        >>> os.makedirs("run")
        >>> np.save("run/step-100.npy", unseen)
        >>> np.save("run/step-200.npy", train)
        >>> byrote.sweep("run", train, holdout).recommended_step
        100
    """
    deployment = Deployment(scheduler, negative_prompt, frames, lora_scale, offload, variant)
    load_options = LoadOptions(base, lora, ema, resolution, prediction_type, device, batch_size, dtype, deployment)
    options = SweepOptions(
        tolerance=tolerance, samples=samples, first_look=first_look, loss_items=loss_items, steps=steps,
        guidance=guidance, prompt=prompt, captions=captions, conditions=conditions, groups=groups, space=space,
        seed=seed, shareable=shareable, trigger=trigger,
    )  # fmt: skip
    job = Sweep(run, train, holdout, load_options, options, progress)
    return run_and_save(job.identity, job.run, out, overwrite, progress)
