"""Scoring a list of prompts against a calibration."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from byrote.data.images import encode_array_uri
from byrote.data.prompts import read_label, read_prompts
from byrote.data.samples import Note
from byrote.errors import InputError
from byrote.geometry.calibration import Calibration
from byrote.models.prompt_lists import is_testbed_name, read_testbed_prompts
from byrote.models.testbed import Testbed
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.results import mark_shareable
from byrote.stats.roc import Accuracy, compute_accuracy
from byrote.tasks.scan.results import Evidence, ScanResult, ScoredPrompt
from byrote.tasks.scan.sampler import CONFIRMATION_SAMPLE_INDICES, PromptSampler
from byrote.tasks.scan.scorer import PromptScorer

_EVIDENCE_IMAGE_COUNT = 4  # per prompt
_CONFIRMED_EVIDENCE_COUNT = 12  # prompts, unless `pictures` is given


class Scan:
    """A scan job. The constructor reads the inputs and loads the model to compute `identity`, and `run` scores."""

    def __init__(
        self,
        make_scorer: Callable[[], PromptScorer],
        prompts: Any,
        column: str | None,
        labels: Any,
        pictures: int,
        confirm: bool,
        steps: int | None,
        guidance: float | None,
        shareable: bool,
    ) -> None:
        label_column = labels if isinstance(labels, str) else None
        user_prompts = None if is_testbed_name(prompts) else read_prompts(prompts, "prompts", column, label_column)
        self.scorer = scorer = make_scorer()
        self.prompts = user_prompts or read_testbed_prompts(Testbed.from_denoiser(scorer.denoiser) or Testbed(), "test")
        if labels is not None and not label_column:
            prompt_count = len(self.prompts.texts)
            raw_labels = [labels] * prompt_count if isinstance(labels, bool) else list(labels)
            if len(raw_labels) != prompt_count:
                raise InputError(
                    f"There are {len(raw_labels):,} labels for {prompt_count:,} prompts. Provide one label per prompt."
                )
            self.prompts = replace(self.prompts, labels=[read_label(label, "labels") for label in raw_labels])
        if (pictures or confirm) and not scorer.denoiser.picture_shape:
            raise InputError("This model cannot decode its samples to images. Omit --pictures and --confirm.")
        self.evidence_count = 0 if shareable else max(pictures, 0)
        self.serving = scorer.denoiser.serving.with_overrides(steps=steps, guidance=guidance)
        self.confirm, self.shareable = confirm, shareable
        self.sampler = PromptSampler(scorer.denoiser, self.serving, scorer.identity.seed)
        settings = scorer.identity.settings | {"rate": scorer.rate} | ({"confirm": True} if confirm else {})
        if self.evidence_count:
            settings |= {"pictures": pictures}
        if self.evidence_count or confirm or self.serving != scorer.denoiser.serving:
            settings |= {"steps": self.serving.steps, "guidance": self.serving.guidance}
            settings |= scorer.denoiser.describe_generation()
        hashes = scorer.identity.input_hashes | {"prompts": hash_json([self.prompts.texts, self.prompts.labels])}
        identity = replace(scorer.identity, command="scan", settings=settings, input_hashes=hashes)
        self.identity = mark_shareable(identity, shareable)

    def run(self, context: RunContext) -> ScanResult:
        scorer, texts = self.scorer, self.prompts.texts
        cache = scorer.open_score_cache(context)
        calibration = scorer.calibrate(cache, context.progress, self.serving)
        rows: list[ScoredPrompt] = []
        forwards_per_prompt = 0
        for chunk in scorer.score_cached(texts, cache, "Scanning", context.progress):
            rows += scorer.flag_scores(texts[len(rows) : len(rows) + len(chunk["score"])], chunk, calibration)
            forwards_per_prompt = max(forwards_per_prompt, int(chunk["forwards"].max()))
        if self.prompts.labels:
            rows = [replace(row, memorized=label) for row, label in zip(rows, self.prompts.labels, strict=True)]
        if self.confirm:
            rows = self._confirm_flagged(rows, context)
        notes = [*self.prompts.notes, *getattr(scorer.reference, "notes", [])]
        if truncated_count := sum(row.truncated for row in rows):
            notes.append(Note(f"The prompts marked as truncated exceed a text encoder's limit ({truncated_count:,})"))
        if scorer.denoiser.distilled:
            notes.append(Note("The model has no unconditional branch, so the empty prompt is used as a proxy"))
        result = ScanResult(
            **vars(self.identity),
            prompts=rows,
            detector=self.identity.settings["detector"],
            forwards_per_prompt=forwards_per_prompt,
            rate=scorer.rate,
            rate_bound=calibration.compute_rate_bound(scorer.rate),
            threshold=calibration.compute_threshold(scorer.rate),
            n_flagged=sum(row.flagged for row in rows),
            n_confirmed=sum(row.is_confirmed for row in rows) if self.confirm else None,
            calibration=calibration,
            accuracy=self._compute_accuracy(rows, calibration),
            notes=notes,
        )
        confirmed_count = 0 if self.shareable else min(result.n_confirmed or 0, _CONFIRMED_EVIDENCE_COUNT)
        count = self.evidence_count or confirmed_count
        return replace(result, evidence=self._generate_evidence(result, count, context)) if count else result

    def _confirm_flagged(self, rows: list[ScoredPrompt], context: RunContext) -> list[ScoredPrompt]:
        # Every rank has the same flags, since the scores are gathered.
        prompts = list(dict.fromkeys(row.prompt for row in rows if row.flagged))
        cache = self.scorer.open_generation_cache(context, self.serving, "confirmations")
        kinds = dict(
            zip(prompts, self.sampler.confirm_prompts(prompts, cache, "Confirming", context.progress), strict=True)
        )
        return [replace(row, confirmation=kinds[row.prompt]) if row.flagged else row for row in rows]

    def _compute_accuracy(self, rows: list[ScoredPrompt], calibration: Calibration) -> Accuracy | None:
        """Compute the ROC statistics, or return None if no prompt is labeled as memorized.

        Without benign labels, the calibration's scores are the negatives, since a ROC curve needs no threshold.
        """
        positives, negatives = ([row.score for row in rows if row.memorized is label] for label in (True, False))
        return compute_accuracy(np.array(positives), np.array(negatives or calibration.scores)) if positives else None

    def _generate_evidence(self, result: ScanResult, count: int, context: RunContext) -> list[Evidence]:
        sampler, denoiser = self.sampler, self.scorer.denoiser
        sample_indices = CONFIRMATION_SAMPLE_INDICES if self.confirm else range(_EVIDENCE_IMAGE_COUNT)

        def generate_images(prompts: list[str]) -> dict[str, np.ndarray]:
            return {"pictures": sampler.generate_images(denoiser.encode_text(prompts)[0], sample_indices)}

        def make_evidence(row: int, images: np.ndarray) -> Evidence:
            is_confirmed = result.prompts[row].is_confirmed
            region = encode_array_uri(sampler.find_repeats(images).draw_region()) if is_confirmed else ""
            return Evidence(row, list(map(encode_array_uri, images[:_EVIDENCE_IMAGE_COUNT])), region)

        top_indices = result.rank_prompts()[:count]
        prompts = [result.prompts[index].prompt for index in top_indices]
        stage = f"Generating in {self.serving.steps} steps at guidance {self.serving.guidance:g}"
        chunk_size = max(denoiser.batch_size // len(sample_indices), 1)
        cache = self.scorer.open_generation_cache(context, self.serving, "images", len(sample_indices))
        chunks = cache.map_texts(prompts, chunk_size, generate_images, stage, context.progress)
        image_sets = (images for chunk in chunks for images in chunk["pictures"])
        return [make_evidence(row, images) for row, images in zip(top_indices, image_sets, strict=True)]
