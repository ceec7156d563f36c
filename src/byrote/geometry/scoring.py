"""Batched scoring of prompts with a detector."""

from collections.abc import Sequence

import numpy as np
import torch

from byrote.diffusion import Condition, Denoiser
from byrote.errors import InputError
from byrote.geometry.detectors import Detector, run_detector
from byrote.geometry.field import Field, SharedProbeCache


def encode_prompts(denoiser: Denoiser, prompts: Sequence[str]) -> tuple[Condition, np.ndarray]:
    """Return the condition for `prompts`, and a mask of those that exceed the token limit."""
    condition, token_lists = denoiser.encode_text(prompts)
    return condition, np.array([*map(len, token_lists)]) > (denoiser.token_limit or np.inf)


# The tensors that `probes` caches may be used with autograd later, which rejects tensors created in inference mode.
@torch.inference_mode(False)
@torch.no_grad()
def score_prompts(probes: SharedProbeCache, detector: Detector, prompts: Sequence[str]) -> dict[str, np.ndarray]:
    """Score `prompts` in batches.

    Returns:
        Arrays with one entry per prompt: `score`, its standard `error` (NaN if unknown), whether the prompt is
        `truncated`, and the number of forward passes in `forwards`.
    """
    batch_size = probes.denoiser.batch_size
    batches = []
    for start in range(0, len(prompts), batch_size):
        condition, truncated = encode_prompts(probes.denoiser, prompts[start : start + batch_size])
        field = Field(probes, condition)
        scores, errors = run_detector(detector, field)
        if not scores.isfinite().all():
            prompt = prompts[start + int(scores.isfinite().int().argmin())]
            raise InputError(
                f"The score of {prompt[:60]!r} is NaN or infinite. Check the model's weights, or load it as float32."
            )
        errors = torch.full_like(scores, torch.nan) if errors is None else errors
        forward_counts = [field.forwards] * len(scores)
        batches.append((scores.cpu().double().numpy(), errors.cpu().double().numpy(), truncated, forward_counts))
    columns = map(np.concatenate, zip(*batches, strict=True))
    return dict(zip(("score", "error", "truncated", "forwards"), columns, strict=True))
