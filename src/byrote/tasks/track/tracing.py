"""Measurement of curvature and magnitude along a sampling trajectory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from byrote.diffusion import Serving
from byrote.diffusion.generation import generate_latents
from byrote.geometry.curvature import probe_sphere
from byrote.geometry.field import Field, SharedProbeCache
from byrote.geometry.scoring import encode_prompts
from byrote.runtime.cache import Arrays, ChunkCache, concatenate_chunks
from byrote.runtime.progress import Progress
from byrote.tasks.track.results import Band, Bands

_MAX_TRACED_STEPS = 10


def trace_prompts(
    probes: SharedProbeCache,
    prompts: Sequence[str],
    serving: Serving,
    pairs: int,
    cache: ChunkCache,
    stage: str,
    progress: Progress,
) -> Arrays:
    """Generate one sample per prompt, and measure its trajectory at up to ten steps.

    The magnitude is measured on the trajectory itself. The sphere is centered on alpha x̂_c, as in the poster.

    Returns:
        `steps`, `curvature`, `error` and `magnitude`, of shape (prompt_count, step_count); the guided `prediction`, of
        shape (prompt_count, step_count, *shape); and `truncated`, of shape (prompt_count,).
    """

    @torch.no_grad()
    def trace_batch(batch: list[str]) -> Arrays:
        condition, truncated = encode_prompts(probes.denoiser, batch)
        trajectory: list[tuple[int, Tensor, Tensor]] = []
        generate_latents(probes.denoiser, condition, [0], probes.seed, serving, lambda *state: trajectory.append(state))
        field = Field(probes, condition)
        rows = []
        for index in np.unique(np.linspace(0, len(trajectory) - 1, _MAX_TRACED_STEPS).round().astype(int)):
            t, z, prediction = trajectory[index]
            conditional = field.bound(z, t)
            sphere = probe_sphere(field, field.scales(t)[0] * conditional, t, pairs)
            magnitude = field.compute_difference(conditional, field.free(z, t), t).norm(dim=1)
            rows.append((torch.full((len(z),), t), *sphere.estimate_curvature(), magnitude, prediction))
        columns = (torch.stack(column, 1).cpu().numpy() for column in zip(*rows, strict=True))
        names = ("steps", "curvature", "error", "magnitude", "prediction")
        return dict(zip(names, columns, strict=True), truncated=truncated)

    return concatenate_chunks(cache.map_texts(prompts, probes.denoiser.batch_size, trace_batch, stage, progress))


def compute_bands(traces: Arrays) -> Bands:
    bands = (Band(*np.quantile(traces[name], [0.05, 0.5, 0.95], 0).tolist()) for name in ("curvature", "magnitude"))
    return Bands(len(traces["steps"]), *bands)
