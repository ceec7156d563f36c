"""Tracking of prompts, for comparison with the percentile band of benign prompts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from byrote.data.images import encode_array_uri
from byrote.data.prompts import read_prompt_arguments
from byrote.diffusion import Denoiser
from byrote.diffusion.fingerprint import compute_fingerprint
from byrote.diffusion.generation import decode_latents
from byrote.errors import InputError
from byrote.geometry.field import SharedProbeCache
from byrote.models.prompt_lists import read_benign_prompts, read_bundled_prompts
from byrote.models.weight_hashes import hash_model
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.results import RunIdentity, check_seed, mark_shareable
from byrote.tasks.track.results import TrackedPrompt, TrackResult
from byrote.tasks.track.tracing import compute_bands, trace_prompts

_MIN_BENIGN_COUNT = 5
_MAX_PROMPT_COUNT = 200


class Track:
    """A tracking job. The constructor reads the inputs and loads the model to compute `identity`, and `run` traces."""

    def __init__(
        self,
        load_model: Callable[[], Denoiser],
        prompts: Any,
        benign: Any,
        column: str | None,
        band: int,
        pairs: int,
        steps: int | None,
        guidance: float | None,
        seed: int,
        shareable: bool,
    ) -> None:
        self.prompts = read_prompt_arguments(prompts, column)
        if len(self.prompts) > _MAX_PROMPT_COUNT:
            raise InputError(
                f"A report can show at most {_MAX_PROMPT_COUNT} tracked prompts, got {len(self.prompts):,}. "
                "Scan them first, and track those with the highest scores."
            )
        if pairs < 2:
            raise InputError(f"pairs must be at least 2 to estimate the curvature's standard error, got {pairs}.")
        user_benign = None if benign is None else read_benign_prompts(benign, column)
        denoiser = load_model()
        self.probes = SharedProbeCache(denoiser, check_seed(seed))
        self.pairs = pairs
        self.serving = denoiser.serving.with_overrides(steps=steps, guidance=guidance)
        all_benign = user_benign or read_bundled_prompts(denoiser)
        indices = np.random.default_rng(seed).permutation(len(all_benign.texts))[: max(band, 0)]
        self.benign = [all_benign.texts[index] for index in indices]
        self.benign_source = all_benign.source
        if len(indices) < _MIN_BENIGN_COUNT:
            raise InputError(
                f"The band requires at least {_MIN_BENIGN_COUNT} benign prompts, got {len(indices)}. "
                "Increase band, or provide more benign prompts."
            )
        settings = {"steps": self.serving.steps, "guidance": self.serving.guidance, "pairs": pairs}
        hashes = {"model": hash_model(denoiser), "prompts": hash_json([self.prompts, self.benign])}
        self.identity = mark_shareable(
            RunIdentity(command="track", seed=seed, settings=settings, input_hashes=hashes), shareable
        )

    def run(self, context: RunContext) -> TrackResult:
        identity, denoiser = self.identity, self.probes.denoiser
        key = [identity.seed, self.serving, self.pairs, identity.input_hashes["model"], denoiser.code_hash]
        cache = context.open_cache(*key)
        cache.validate(compute_fingerprint(denoiser, denoiser.encode_text(self.benign[:1])[0], self.serving.guidance))
        traces, benign_traces = (
            trace_prompts(self.probes, prompts, self.serving, self.pairs, cache, stage, context.progress)
            for prompts, stage in ((self.prompts, "Tracking"), (self.benign, "Tracking the benign band"))
        )
        tracked_prompts = []
        for index, prompt in enumerate(self.prompts):
            predictions = traces["prediction"][index]
            images = decode_latents(denoiser, torch.from_numpy(predictions)) if denoiser.picture_shape else ()
            values = (traces[name][index].tolist() for name in ("truncated", "curvature", "error", "magnitude"))
            truncated, curvature, error, magnitude = values
            tracked_prompts.append(
                TrackedPrompt(prompt, truncated, curvature, error, magnitude, list(map(encode_array_uri, images)))
            )
        return TrackResult(
            **vars(identity),
            steps=traces["steps"][0].tolist(),
            prompts=tracked_prompts,
            benign=compute_bands(benign_traces),
            benign_source=self.benign_source,
        )
