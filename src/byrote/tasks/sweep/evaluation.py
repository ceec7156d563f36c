"""Evaluation of one checkpoint at a time, with losses and samples cached on disk."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from byrote.copies.scores import CLOSE_THRESHOLD
from byrote.data.images import Images
from byrote.data.samples import Samples
from byrote.features.comparison import Comparison
from byrote.features.reference import ReferenceSet
from byrote.runtime.cache import ChunkCache
from byrote.runtime.context import RunContext
from byrote.runtime.hashes import hash_json
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity
from byrote.stats.sample_sizes import compute_default_sample_count
from byrote.stats.significance import compute_wilson_interval
from byrote.tasks.audit.auditor import Auditor
from byrote.tasks.audit.results import AuditResult
from byrote.tasks.sweep.candidates import LazyCheckpoint, require_finite, translate_checkpoint_errors
from byrote.tasks.sweep.noise_baseline import NoiseBaseline
from byrote.tasks.sweep.options import SweepOptions
from byrote.tasks.sweep.results import Checkpoint, SubjectMetrics
from byrote.tasks.sweep.selection import AcceptanceCriteria
from byrote.tasks.sweep.streams import CONFIRMATION, SCREENING, TRIGGER
from byrote.tasks.sweep.subject import PREVIEW_COUNT, SubjectEvaluator

if TYPE_CHECKING:  # a sweep of sample files needs no torch
    from byrote.diffusion import Denoiser

_NOISE_REASON = "Its samples are more similar to noise than to the real data."
_MIN_NOISE_SAMPLES = 50


class CheckpointEvaluator:
    """Screens and confirms checkpoints. `example` is one of the run's models, or one of its sample sets."""

    def __init__(
        self, reference_set: ReferenceSet, example: "Denoiser | Samples", options: SweepOptions, progress: Progress
    ) -> None:
        self.reference_set, self.options, self.example = reference_set, options, example
        self.model_evaluator = None
        if isinstance(example, Samples):
            with translate_checkpoint_errors():
                self._auditor = Auditor(reference_set, reference_set.split_contact_sheets(example), progress)
        else:
            from byrote.tasks.sweep.model_evaluation import ModelEvaluator

            self.model_evaluator = ModelEvaluator(example, reference_set.splits, options)
            codec = self.model_evaluator.codec
            self._auditor = Auditor(reference_set, codec.build_samples(codec.make_example(), "samples"), progress)
        self.has_holdout, comparison = reference_set.holdout is not None, self._auditor.example_comparison
        # The assumption checks' noise comes mostly from their queries, so the query count must not depend on an option.
        self.null_distribution = self._auditor.get_null_distribution(comparison, 1_000, RunContext(progress))
        checks = [assumption.check for assumption in self.null_distribution.assumption_checks]
        positive_control = self.null_distribution.positive_control
        self.assumption_checks = checks + ([positive_control] if positive_control else [])
        self.assumptions_hold = not any(check.fired for check in self.assumption_checks)
        self.sample_count, self.screening_count = None, 0
        is_fine_tune = not self.model_evaluator or self.model_evaluator.conditioning.captions
        self.subject_evaluator = None
        if is_fine_tune and not self.has_holdout and isinstance(reference_set.train, Images):
            self.subject_evaluator = SubjectEvaluator(reference_set.train, options.shareable)
        self._noise_baseline: NoiseBaseline | None = None
        settings: dict[str, Any] = {"space": comparison.space.name, "shareable": options.shareable}
        hashes = reference_set.compute_hashes(comparison)
        if self.model_evaluator:
            train_fraction = self.null_distribution.pool.train_fraction
            self.sample_count = options.samples or (
                compute_default_sample_count(train_fraction, options.tolerance)
                if self.has_holdout
                else 200
                if self.subject_evaluator
                else 100
            )
            self.screening_count = options.first_look or (
                min(250, self.sample_count) if self.has_holdout else self.sample_count
            )
            evaluation_settings = (
                asdict(self.model_evaluator.serving)
                | self.model_evaluator.description
                | {"loss_items": options.loss_items}
            )
            hashes["conditions"] = hash_json([self.model_evaluator.conditioning.compute_fingerprint(), options.prompts])
            self._settings_hash = hash_json([evaluation_settings, hashes, options.seed, self.model_evaluator.code_hash])
            settings |= evaluation_settings | {"samples": self.sample_count, "first_look": self.screening_count}
            settings["prompts"] = len(options.prompts) if options.shareable else options.prompts
        settings["tolerance"] = options.tolerance
        self.identity = RunIdentity(command="sweep", seed=reference_set.seed, settings=settings, input_hashes=hashes)

    def get_criteria(self, checkpoint_count: int) -> AcceptanceCriteria:
        return AcceptanceCriteria(self.options.tolerance, self.sample_count, checkpoint_count, self.assumptions_hold)

    def open_checkpoint_cache(self, content_hash: str, context: RunContext) -> ChunkCache:
        return context.open_cache(content_hash, self._settings_hash)

    def load_losses(self, checkpoint: Checkpoint, context: RunContext) -> np.ndarray | None:
        if not self.model_evaluator:
            return None
        cached = self.open_checkpoint_cache(checkpoint.content_hash, context).load("losses")
        return cached["losses"] if cached else None

    def screen_checkpoint(self, candidate: LazyCheckpoint, context: RunContext) -> Checkpoint:
        """Compute the losses, and audit a small number of samples."""
        checkpoint = Checkpoint(step=candidate.step, name=candidate.name, content_hash=candidate.content_hash)
        if self.model_evaluator is None:
            return self._record_audit(checkpoint, candidate.open(), context, confirming=True)
        open_model = cache(candidate.open)
        if candidate.has_user_code:
            self.open_checkpoint_cache(candidate.content_hash, context).validate(
                self.model_evaluator.compute_outputs(open_model())
            )
        if (losses := self.load_losses(checkpoint, context)) is None:
            losses = self.model_evaluator.compute_losses(open_model(), context.progress, f"Losses of {candidate.name}")
            self.open_checkpoint_cache(candidate.content_hash, context).save("losses", {"losses": losses})
        train_losses, holdout_losses = np.split(
            require_finite(losses).astype(float), [len(self.model_evaluator.loss_rows[0])]
        )
        checkpoint = replace(
            checkpoint,
            train_loss=float(train_losses.mean()),
            test_loss=float(holdout_losses.mean()) if self.has_holdout else None,
            flaw=self.model_evaluator.find_failure_reason(self.example, train_losses),  # type: ignore[arg-type]
        )
        samples = self._generate_samples(candidate, open_model, SCREENING, self.screening_count, context)
        checkpoint = self._record_audit(checkpoint, samples, context, confirming=False)
        if self.subject_evaluator and self.model_evaluator.conditioning.has_separate_trigger:
            samples = self._generate_samples(candidate, open_model, TRIGGER, self.screening_count, context)
            metrics = self._measure_subject(TRIGGER, samples, self._auditor.encode(samples, context.progress), context)
            checkpoint = replace(checkpoint, subject=checkpoint.subject + metrics)
        return checkpoint

    def _measure_subject(
        self, stream: int, samples: Samples, comparison: Comparison, context: RunContext
    ) -> list[SubjectMetrics]:
        if self.subject_evaluator is None:
            return []
        name, prompts = "samples", []
        if self.model_evaluator:
            name = "trigger" if stream == TRIGGER else "prompts" if self.options.prompts else "captions"
            prompts = self.model_evaluator.conditioning.list_sample_prompts(
                stream, range(min(len(samples), PREVIEW_COUNT))
            )
        else:
            samples = self.reference_set.split_contact_sheets(samples)
        matches = self._auditor.match_samples(comparison, context, CLOSE_THRESHOLD)
        return [self.subject_evaluator.measure(name, cast(Images, samples), matches, prompts)]

    def confirm_checkpoint(
        self, checkpoint: Checkpoint, candidate: LazyCheckpoint, criteria: AcceptanceCriteria, context: RunContext
    ) -> Checkpoint:
        """Audit independent samples. Stop after a quarter or half of them if the checkpoint cannot pass."""
        open_model, total_count = cache(candidate.open), self.sample_count or 0
        early_stop_counts = [count for count in (total_count // 4, total_count // 2) if count > self.screening_count]
        for sample_count in [*early_stop_counts, total_count]:
            samples = self._generate_samples(candidate, open_model, CONFIRMATION, sample_count, context)
            audit, _ = self._audit(samples, context, preview_count=12)
            if criteria.find_rejection_reason(audit):
                break
        return replace(checkpoint, audit=audit, confirming=True, train_share=audit.train_share, verdict=audit.verdict)

    def _record_audit(
        self, checkpoint: Checkpoint, samples: Samples, context: RunContext, confirming: bool
    ) -> Checkpoint:
        audit, comparison = self._audit(samples, context, preview_count=6)
        rate = None if audit.near_copies is None else audit.near_copies / audit.n_generated
        return replace(
            checkpoint,
            audit=audit,
            flaw=checkpoint.flaw or _NOISE_REASON * self._is_noise(audit, comparison, context),
            confirming=confirming,
            subject=self._measure_subject(SCREENING, samples, comparison, context),
            overlap_kl=audit.overlap_kl,
            overlap_kl_floor=audit.overlap_kl_floor,
            train_share=audit.train_share,
            verdict=audit.verdict,
            near_copy_rate=rate,
            near_copy_interval=None if rate is None else compute_wilson_interval(rate, audit.n_generated),
        )

    def _is_noise(self, audit: AuditResult, comparison: Comparison, context: RunContext) -> bool:
        is_comparable = self.has_holdout and audit.space_description == comparison.space.description
        if not is_comparable or audit.verdict == "copying" or audit.n_generated < _MIN_NOISE_SAMPLES:
            return False
        pool = self._auditor.get_null_distribution(comparison, audit.n_generated, context).pool
        if self._noise_baseline is None or self._noise_baseline.pool is not pool:
            self._noise_baseline = NoiseBaseline(pool, self.reference_set.seed)
        return self._noise_baseline.is_noise(comparison.generated.rows, audit.mean_distance or 0)

    def _audit(self, samples: Samples, context: RunContext, preview_count: int) -> tuple[AuditResult, Comparison]:
        with translate_checkpoint_errors():
            samples = samples if self.model_evaluator else self.reference_set.split_contact_sheets(samples)
            comparison = self._auditor.encode(samples, context.progress)
        return self._auditor.audit(samples, comparison, context, self.options.shareable, preview_count), comparison

    def _generate_samples(
        self,
        candidate: LazyCheckpoint,
        open_model: Callable[[], "Denoiser"],
        stream: int,
        sample_count: int,
        context: RunContext,
    ) -> Samples:
        """Generate or load samples. Chunk boundaries follow the cached ones, so no sample is generated twice."""
        model_evaluator = self.model_evaluator
        assert model_evaluator is not None
        chunk_cache = self.open_checkpoint_cache(candidate.content_hash, context)
        prefix = f"samples-{stream}-"
        cached_ends = {
            int(start): int(end)
            for *_, start, end in (name.split("-") for name in chunk_cache.list_names(f"{prefix}*-"))
        }
        indices_by_chunk, start = {}, 0
        while start < sample_count:
            end = cached_ends.get(start, min(start + model_evaluator.batch_size, sample_count))
            indices_by_chunk[f"{prefix}{start}-{end}"], start = range(start, end), end
        stage, batches = f"{'Confirming' if stream == CONFIRMATION else 'Sampling'} {candidate.name}", []
        chunks = chunk_cache.map_jobs(
            indices_by_chunk.items(),
            lambda sample_indices: {"samples": model_evaluator.generate_samples(open_model(), stream, sample_indices)},
        )
        for sample_indices, chunk in zip(indices_by_chunk.values(), chunks, strict=True):
            batches.append(chunk["samples"])
            total_count = (self.sample_count or sample_count) if stream == CONFIRMATION else sample_count
            context.progress(stage, min(sample_indices.stop, sample_count), total_count)
        return model_evaluator.codec.build_samples(
            np.concatenate(batches)[:sample_count], f"samples of {candidate.name}"
        )
