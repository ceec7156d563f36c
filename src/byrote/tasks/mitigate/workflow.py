"""The mitigation workflow that `byrote.mitigate` and `byrote.Guard` share."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

from byrote.data.images import encode_array_uri
from byrote.diffusion import Condition, Serving
from byrote.diffusion.denoiser import select_rows
from byrote.errors import InputError
from byrote.geometry.calibration import Calibration
from byrote.geometry.field import SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.runtime import process_group
from byrote.runtime.cache import Arrays, ChunkCache
from byrote.runtime.hashes import hash_json
from byrote.runtime.lru import LruCache
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import RunIdentity
from byrote.tasks.mitigate.attribution import compute_word_attributions
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.mitigate.requests import RequestSettings
from byrote.tasks.mitigate.results import MitigatedPrompt, MitigationResult, name_embedding_file
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig
from byrote.tasks.mitigate.train_matching import find_training_matches, index_training_images
from byrote.tasks.scan.results import ScoredPrompt
from byrote.tasks.scan.scorer import PromptScorer

_MIN_SAMPLE_COUNT = _PREVIEW_COUNT = 4


class Mitigator:
    """Mitigates the prompts that a scorer flags, and keeps the last `cache_size` outcomes in host memory."""

    def __init__(
        self,
        scorer: PromptScorer,
        *,
        train: Any = None,
        verify: bool,
        explain: bool,
        samples: int,
        strength: float,
        steps: int | None = None,
        guidance: float | None = None,
        progress: Progress = ignore_progress,
        cache_size: int = 0,
    ) -> None:
        denoiser = scorer.denoiser
        if any(weights.is_inference() for part in denoiser.modules().values() for weights in part.parameters()):
            raise InputError("Weights that were loaded in inference_mode give no gradients. Load the model outside it.")
        if verify and not denoiser.picture_shape:
            raise InputError("This model cannot decode its samples, so nothing can be verified. Pass --no-verify.")
        if samples < _MIN_SAMPLE_COUNT:
            raise InputError(
                f"samples is {samples}, too few to detect a repeated image. Pass {_MIN_SAMPLE_COUNT} or more."
            )
        if train is not None and not verify:
            raise InputError("The training images are used only for verification. Omit --train or --no-verify.")
        self.scorer, self.explain, self.samples = scorer, explain, samples * verify
        self.serving, self.config = denoiser.serving.with_overrides(steps, guidance), OptimizerConfig(strength)
        self._get_optimizer = lru_cache(8)(self._build_optimizer)
        self._get_probes = lru_cache(4)(self._build_probes)
        self._outcomes = LruCache[tuple[str, RequestSettings], tuple[MitigatedPrompt, Condition]](cache_size)
        shape = denoiser.picture_shape
        self.train = (
            None if train is None or not shape else index_training_images(train, shape, scorer.identity.seed, progress)
        )

    def make_identity(self, prompts: list[str], serving: Serving) -> RunIdentity:
        run, sampling = self.scorer.identity, {"steps": serving.steps, "guidance": serving.guidance}
        settings = run.settings | {
            "rate": self.scorer.rate,
            "samples": self.samples,
            **sampling,
            **self.scorer.denoiser.describe_generation(),
            **asdict(self.config),
        }
        hashes = {"prompts": hash_json(prompts)} | ({"train": self.train.train_hash} if self.train else {})
        return replace(run, command="mitigate", settings=settings, input_hashes=run.input_hashes | hashes)

    def _build_probes(self, sequence_length: int | None) -> SharedProbeCache:
        probes = self.scorer.probes
        denoiser = RequestSettings(self.serving, None, sequence_length).adapt_text_encoding(probes.denoiser)
        return SharedProbeCache(denoiser, probes.seed) if sequence_length else probes

    def _build_optimizer(
        self, settings: RequestSettings, benign_scores: tuple[float, ...], threshold: float
    ) -> MitigationOptimizer:
        probes, train = self._get_probes(settings.sequence_length), self.train
        count_matches = (lambda images: len(find_training_matches(train, images))) if train else None
        return MitigationOptimizer(
            probes, self.scorer.detector, benign_scores, threshold, settings.serving, self.samples, self.config,
            count_matches, settings.adapt_size(probes.denoiser),
        )  # fmt: skip

    @torch.inference_mode(False)
    def screen(self, prompts: list[str], settings: RequestSettings, calibration: Calibration) -> list[ScoredPrompt]:
        """Score `prompts`. Another sequence length truncates them differently, so the higher of both scores counts."""
        scored = list(self.scorer.stream(prompts, calibration))
        if not settings.sequence_length:
            return scored
        scores = score_prompts(self._get_probes(settings.sequence_length), self.scorer.detector, prompts)
        pairs = zip(scored, self.scorer.flag_scores(prompts, scores, calibration), strict=True)
        return [max(pair, key=lambda entry: entry.score) for pair in pairs]

    @torch.inference_mode(False)
    def mitigate(
        self,
        scored: list[ScoredPrompt],
        settings: RequestSettings,
        calibration: Calibration,
        cache: ChunkCache | None = None,
        progress: Progress = ignore_progress,
    ) -> MitigationResult:
        """Mitigate the flagged prompts of `screen`'s result. With `cache`, ranks share and store the batches."""
        scorer, denoiser = self.scorer, self._get_probes(settings.sequence_length).denoiser
        if cache:  # ranks round differently, and must agree on the flagged prompts
            scored = msgspec.convert(process_group.run_on_rank_zero(lambda: scored), list[ScoredPrompt])
        flagged = {entry.prompt: entry for entry in scored if entry.flagged}
        batch_size = max(denoiser.batch_size // 4, 1)  # a gradient needs several times the memory

        def mitigate_batch(batch: list[str]) -> Arrays:
            return _serialize_batch(
                *self._mitigate_flagged([flagged[prompt] for prompt in batch], settings, calibration)
            )

        mitigated = {prompt: cached for prompt in flagged if (cached := self._outcomes.get((prompt, settings)))}
        texts = [prompt for prompt in flagged if prompt not in mitigated]
        batches = (
            cache.map_texts(texts, batch_size, mitigate_batch, "Mitigating", progress)
            if cache and texts
            else (mitigate_batch(texts[start : start + batch_size]) for start in range(0, len(texts), batch_size))
        )
        mitigated |= {entry[0].prompt: entry for batch in batches for entry in _deserialize_batch(batch)}
        if texts:
            scorer.check_unchanged()
        for prompt in texts:
            self._outcomes.put((prompt, settings), mitigated[prompt])
        identity = self.make_identity([entry.prompt for entry in scored], settings.serving)
        result = MitigationResult(**vars(identity), prompts=[], calibration=calibration)
        for number, entry in enumerate(scored, 1):
            outcome, condition = mitigated.get(entry.prompt) or (
                _describe_unchanged(entry),
                denoiser.encode_text([entry.prompt])[0],
            )
            if outcome.status != "failed":
                outcome = replace(outcome, file=name_embedding_file(number))
                result.attach(
                    outcome.file,
                    denoiser.convert_for_pipeline(
                        {name: value.to(denoiser.device) for name, value in condition.items()}
                    ),
                )
            result.prompts.append(outcome)
        return result

    def _mitigate_flagged(
        self, flagged: list[ScoredPrompt], settings: RequestSettings, calibration: Calibration
    ) -> tuple[list[MitigatedPrompt], Condition]:
        scorer, outcomes = self.scorer, []
        optimizer = self._get_optimizer(settings, tuple(calibration.scores), calibration.compute_threshold(scorer.rate))
        soft_prompts, scores, verdicts, before, repeats = optimizer([entry.prompt for entry in flagged])
        condition, p_values, changes = (
            soft_prompts.condition,
            calibration.compute_p_values(scores),
            soft_prompts.compute_change_norms(),
        )
        after = (
            optimizer.sampler.generate_images(condition, range(_PREVIEW_COUNT))
            if self.explain and before is not None
            else None
        )
        for row, (scored, (status, reason)) in enumerate(zip(flagged, verdicts, strict=True)):
            score = float(np.nan_to_num(scores[row], nan=scored.score))  # JSON has no NaN, and such a prompt has failed
            outcome = replace(
                _describe_unchanged(scored), status=status, reason=reason, score_after=score,
                p_value_after=float(p_values[row]), steps=soft_prompts.steps[row], change=changes[row],
                deleted_words=soft_prompts.deleted_words[row],
            )  # fmt: skip
            if self.explain:
                outcome = replace(
                    outcome, words=compute_word_attributions(scorer.probes, scorer.detector, scored.prompt)
                )
            if before is not None and after is not None:
                outcome = _attach_previews(outcome, before[row], after[row], repeats[row].draw_region())
            outcomes.append(outcome)
        return outcomes, condition


def _serialize_batch(outcomes: list[MitigatedPrompt], condition: Condition) -> Arrays:
    """Serialize to bytes, since NumPy has no bfloat16."""
    tensors = safetensors.torch.save({name: value.detach().contiguous() for name, value in condition.items()})
    parts = {"outcomes": msgspec.json.encode(outcomes), "condition": tensors}
    return {name: np.frombuffer(content, np.uint8) for name, content in parts.items()}


def _deserialize_batch(batch: Arrays) -> Iterator[tuple[MitigatedPrompt, Condition]]:
    condition = safetensors.torch.load(batch["condition"].tobytes())
    for row, outcome in enumerate(msgspec.json.decode(batch["outcomes"].tobytes(), type=list[MitigatedPrompt])):
        yield outcome, select_rows(condition, [row])


def _describe_unchanged(scored: ScoredPrompt) -> MitigatedPrompt:
    return MitigatedPrompt(
        prompt=scored.prompt, status="unflagged", reason="It is unchanged. That does not rule out memorization.",
        truncated=scored.truncated, score_before=scored.score, p_value_before=scored.p_value,
        score_after=scored.score, p_value_after=scored.p_value,
    )  # fmt: skip


def _attach_previews(
    outcome: MitigatedPrompt, before: np.ndarray, after: np.ndarray, region: np.ndarray
) -> MitigatedPrompt:
    old, new = (list(map(encode_array_uri, images[:_PREVIEW_COUNT])) for images in (before, after))
    return replace(outcome, before=old, after=new, region=encode_array_uri(region))
