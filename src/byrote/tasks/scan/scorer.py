"""Calibrated scoring of prompts with one model and one detector."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from byrote.data.prompts import Prompts
from byrote.diffusion import Denoiser, Serving
from byrote.diffusion.fingerprint import compute_fingerprint
from byrote.errors import InputError, StaleCalibrationError
from byrote.geometry.calibration import Calibration, check_rate, check_spread
from byrote.geometry.detector_names import describe_detector, find_detector, get_revision, rebuild_detector
from byrote.geometry.detectors import Detector
from byrote.geometry.field import SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.models.prompt_lists import read_benign_prompts, read_bundled_prompts
from byrote.models.weight_hashes import compute_weight_fingerprint, hash_model
from byrote.runtime import process_group
from byrote.runtime.cache import Arrays, ChunkCache, concatenate_chunks
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity, check_seed
from byrote.tasks.scan.decontamination import find_memorized_prompts
from byrote.tasks.scan.results import ScoredPrompt
from byrote.tasks.scan.sampler import PromptSampler

_BATCHES_PER_CHUNK = 4  # per cache chunk, which is the most that an interruption loses
_DISPLAYED_BENIGN_COUNT = 5
_RECALIBRATION_FIX = "Recalibrate by passing --benign instead of --calibration."


class PromptScorer:
    """A validated model and detector, with their run identity. It flags prompts given the result of `calibrate`."""

    @torch.inference_mode(False)
    def __init__(
        self,
        load_model: Callable[[], Denoiser],
        benign: Any,
        calibration: Calibration | StrPath | None,
        detector: Detector | str | None,
        rate: float,
        seed: int | None,
        column: str | None,
    ) -> None:
        if benign is not None and calibration is not None:
            raise InputError("benign and calibration are mutually exclusive. Omit one of them.")
        reference: Calibration | Prompts | None = None if benign is None else read_benign_prompts(benign, column)
        if calibration is not None:
            reference = stored = calibration if isinstance(calibration, Calibration) else Calibration.read(calibration)
            detector = detector or rebuild_detector(stored.settings)
            seed = stored.seed if seed is None else seed
        self.detector = find_detector(detector)
        self.rate = rate
        self._uses_bundled_prompts = reference is None
        if reference:  # fail before the slow model load
            check_rate(rate, _count_benign_prompts(reference), reference.source)
        self.denoiser = load_model()
        self.probes = SharedProbeCache(self.denoiser, check_seed(seed or 0))
        self.reference = reference or read_bundled_prompts(self.denoiser)
        check_rate(rate, _count_benign_prompts(self.reference), self.reference.source)
        hashes = {"model": hash_model(self.denoiser), "benign": hash_json(_get_benign_entries(self.reference))}
        self.identity = RunIdentity(
            command="calibration", seed=seed or 0, settings=describe_detector(self.detector), input_hashes=hashes
        )
        self._weight_fingerprint = compute_weight_fingerprint(self.denoiser)
        if isinstance(self.reference, Calibration):
            self._check_prompt = self.reference.anchor
            self._validate_calibration(self.reference)
        else:
            self._check_prompt = self.reference.texts[0]

    def _validate_calibration(self, stored: Calibration) -> None:
        if not stored.anchor:
            raise StaleCalibrationError(
                f"The calibration is from a shareable result, so it has no prompts. {_RECALIBRATION_FIX}"
            )
        if stored.input_hashes["model"] != self.identity.input_hashes["model"]:
            raise StaleCalibrationError(
                f"The calibration is for another model, LoRA, resolution or precision. {_RECALIBRATION_FIX}"
            )
        is_same_detector = stored.settings["detector"] == self.identity.settings["detector"]
        if is_same_detector and "detector_revision" not in stored.settings and (reason := get_revision(self.detector)):
            raise StaleCalibrationError(
                f"The calibration is for an earlier version of the detector {stored.settings['detector']}: {reason}. "
                f"{_RECALIBRATION_FIX}"
            )
        if (stored.settings, stored.seed) != (self.identity.settings, self.identity.seed):
            raise StaleCalibrationError(
                f"The calibration is for the detector {stored.settings['detector']} with "
                f"{stored.settings['detector_settings']} and seed {stored.seed}. Omit --detector and --seed."
            )
        if not _are_scores_close(stored.anchor_score, self._check_prompt_score):
            raise StaleCalibrationError(
                f"The calibration's check prompt scores {self._check_prompt_score:.6g}, not the stored "
                f"{stored.anchor_score:.6g}: the model or the detector changed. {_RECALIBRATION_FIX}"
            )

    @cached_property
    def _check_prompt_score(self) -> float:
        return self._score_check_prompt()

    def _score_check_prompt(self) -> float:
        """Score the check prompt on every rank, verify that the scores agree, and return that of rank 0."""
        rank_zero_score, *other_scores = process_group.all_gather(
            lambda: float(self._score_prompts([self._check_prompt])["score"][0]), "anchor"
        )
        if not all(_are_scores_close(rank_zero_score, score) for score in other_scores):
            raise InputError("One prompt gets different scores in different processes. Load the same model in each.")
        return rank_zero_score

    def _score_prompts(self, prompts: Sequence[str]) -> Arrays:
        return score_prompts(self.probes, self.detector, prompts)

    def open_score_cache(self, context: RunContext) -> ChunkCache:
        """Open the cache of this model's and detector's scores. It is cleared if the check prompt's score changed."""
        identity = self.identity
        score = self._check_prompt_score
        cache = context.open_cache(
            identity.seed,
            identity.settings,
            identity.input_hashes["model"],
            self.denoiser.code_hash,
            self._check_prompt,
        )
        if (cached := cache.load("anchor")) is None or not _are_scores_close(float(cached["score"]), score):
            if not _are_scores_close(score, self._score_check_prompt()):
                raise InputError(
                    "One prompt gets different scores in repeated runs. Put the model in eval mode, and use "
                    "field.noise for all of the detector's randomness."
                )
            cache.clear()
            cache.save("anchor", {"score": np.array(score)})
        return cache

    def open_generation_cache(self, context: RunContext, serving: Serving, *key: object) -> ChunkCache:
        """Open a cache of the model's generations. It is cleared if the model's outputs changed."""
        model_hashes = self.identity.input_hashes["model"], self.denoiser.code_hash
        cache = context.open_cache(
            self.identity.seed, *model_hashes, serving, self.denoiser.describe_generation(), *key
        )
        condition = self.denoiser.encode_text([self._check_prompt])[0]
        cache.validate(compute_fingerprint(self.denoiser, condition, serving.guidance))
        return cache

    def calibrate(self, cache: ChunkCache, progress: Progress, serving: Serving | None = None) -> Calibration:
        """Score the benign prompts, or return the stored calibration if one was passed instead.

        A user's prompts are left out if they are outliers and repeat an image under `serving`, or else the model's.
        """
        if isinstance(self.reference, Calibration):
            return self.reference
        prompts, source = self.reference.texts, self.reference.source
        scores = concatenate_chunks(self.score_cached(prompts, cache, "Calibrating", progress))["score"]
        check_spread(scores, source)
        ranked_scores = {prompts[index]: float(scores[index]) for index in np.argsort(-scores, kind="stable")}
        excluded = []
        if self.denoiser.picture_shape and not self._uses_bundled_prompts:
            sampler = PromptSampler(self.denoiser, serving or self.denoiser.serving, self.identity.seed)
            confirmations = cache.open_subcache(
                "confirmations", sampler.serving, self.denoiser.describe_generation(), f"{self._check_prompt_score:.3g}"
            )
            confirm = partial(
                sampler.confirm_prompts, cache=confirmations,
                stage="Checking the highest benign prompts", progress=progress,
            )  # fmt: skip
            excluded = find_memorized_prompts(ranked_scores, confirm)
        for prompt in excluded:
            del ranked_scores[prompt]
        return Calibration(
            **vars(self.identity), scores=sorted(ranked_scores.values()), source=source,
            bundled=self._uses_bundled_prompts, highest=list(islice(ranked_scores, _DISPLAYED_BENIGN_COUNT)),
            anchor=self._check_prompt, anchor_score=self._check_prompt_score, excluded=excluded,
            n_excluded=len(excluded),
        )  # fmt: skip

    def score_cached(
        self, prompts: Sequence[str], cache: ChunkCache, stage: str, progress: Progress
    ) -> Iterator[Arrays]:
        chunk_size = _BATCHES_PER_CHUNK * self.denoiser.batch_size
        return cache.map_texts(prompts, chunk_size, self._score_prompts, stage, progress)

    def flag_scores(self, prompts: Iterable[str], chunk: Arrays, calibration: Calibration) -> list[ScoredPrompt]:
        p_values = calibration.compute_p_values(chunk["score"])
        threshold = calibration.compute_threshold(self.rate)
        columns = (column.tolist() for column in (chunk["score"], p_values, chunk["truncated"], chunk["error"]))
        return [
            ScoredPrompt(prompt, score, p_value, score > threshold, truncated, None if math.isnan(error) else error)
            for prompt, score, p_value, truncated, error in zip(prompts, *columns, strict=True)
        ]

    def check_unchanged(self) -> None:
        """Raise StaleCalibrationError if the weights changed, which the model's owner may cause at any time."""
        if (fingerprint := compute_weight_fingerprint(self.denoiser)) != self._weight_fingerprint:
            if hash_model(self.denoiser) != self.identity.input_hashes["model"]:
                raise StaleCalibrationError("The model's weights or LoRA changed after calibration. Recalibrate it.")
            self._weight_fingerprint = fingerprint

    def stream(self, prompts: Iterable[str], calibration: Calibration) -> Iterator[ScoredPrompt]:
        """Score `prompts` lazily, with at most one batch in memory. The iterable may be infinite."""
        iterator = iter([prompts] if isinstance(prompts, str) else prompts)
        for batch in iter(lambda: list(islice(iterator, self.denoiser.batch_size)), []):
            self.check_unchanged()
            yield from self.flag_scores(batch, self._score_prompts(batch), calibration)


def _get_benign_entries(reference: Calibration | Prompts) -> Sequence[object]:
    return reference.scores if isinstance(reference, Calibration) else reference.texts


def _count_benign_prompts(reference: Calibration | Prompts) -> int:
    return len(_get_benign_entries(reference)) + getattr(reference, "n_excluded", 0)


def _are_scores_close(first: float, second: float) -> bool:
    """Compare two scores, tolerating the rounding differences between machines."""
    return math.isclose(first, second, rel_tol=2e-3, abs_tol=1e-4)
