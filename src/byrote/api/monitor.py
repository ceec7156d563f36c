"""`byrote.Monitor`."""

import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from byrote.api.results import get_work_directory, write_result
from byrote.errors import InputError, UnusableCheckpointError
from byrote.features.names import SpaceName
from byrote.features.reference import Groups, ReferenceSet
from byrote.models.deployment import Resolution
from byrote.models.load import load
from byrote.report.shareable import redact_result
from byrote.runtime import process_group
from byrote.runtime.context import RunContext
from byrote.runtime.output_lock import StrPath, lock_output
from byrote.runtime.progress import ignore_progress
from byrote.runtime.results import RESULT_NAME, read_result_as
from byrote.tasks.audit.verdict import explain_inconclusive
from byrote.tasks.sweep.candidates import LazyCheckpoint
from byrote.tasks.sweep.evaluation import CheckpointEvaluator
from byrote.tasks.sweep.options import SweepOptions
from byrote.tasks.sweep.results import Checkpoint, SweepResult
from byrote.tasks.sweep.selection import assign_statuses, find_recommended, get_rank_key
from byrote.tasks.sweep.summary import build_sweep_result

_METRIC_NAMES = (
    "train_loss",
    "test_loss",
    "overlap_kl",
    "train_share",
    "excess_bound",
    "membership_auc",
    "membership_tpr",
    "near_copy_rate",
    "copy_bound",
)


class Monitor:
    """An incremental sweep that runs inside a training loop.

    Args:
        model: A `Denoiser` or a pipeline that shares the weights being trained.
        train: The training set, in any format that `byrote.audit` accepts.
        holdout: Real data that was split off at random before training. Without it, no step is recommended.
        out: Output directory. Each check rewrites its result.json and report.html. If None, nothing is saved.
        patience: Number of consecutive checks without improvement after which `should_stop` is true.
        resume: Continue from the checks that are saved in `out`.
        overwrite: Replace the result in `out`.
        tolerance: A checkpoint qualifies if the upper bound of its excess, the fraction of samples attributable to
            training items, is below this value. Must be between 0 and 1.
        samples: Number of new samples that confirm a checkpoint. The default depends on the split and `tolerance`.
        first_look: Number of samples that screen each checkpoint. Defaults to 250, or 100 without a holdout.
        loss_items: Maximum number of items per split on which losses are computed.
        steps: Sampler steps, as in deployment. Defaults to the model's.
        guidance: Guidance scale, as in deployment. Defaults to the model's.
        prompt: One or more prompts to sample instead of the captions.
        captions: Name of the caption column in the metadata, or `(train_captions, holdout_captions)`.
        conditions: `(train_conditions, holdout_conditions)` for a network that is conditioned on tensors. Each maps
            keyword names to tensors of shape (item_count, ...).
        groups: The unit by which the data was split: a column name, a regular expression over file names, or the
            group IDs as `(train_ids, holdout_ids)`. Defaults to the groups that `byrote.split` recorded, if any.
        space: Feature space in which items are compared. "auto" selects it from the type of the data.
        seed: Random seed.
        shareable: Omit images, rows, prompts, captions and file names from the result and the output directory.
        trigger: The trigger word or instance prompt of a fine-tune.
        resolution: Image size in pixels, as in `byrote.load`.
        scheduler: A diffusers scheduler to use instead, such as "DPMSolverMultistep,use_karras_sigmas=true".
        negative_prompt: The negative prompt of every generation.
        frames: Number of frames that a video model generates.

    Attributes:
        result: The `SweepResult` of all checks so far, or None before the first.

    Raises:
        InputError: An argument is invalid, `train` and `holdout` fail an assumption check, or `out` holds a result
            that is neither resumed nor overwritten.

    Example:
        >>> import byrote, torch
        >>> from byrote.diffusion import NetworkDenoiser, Schedule
        >>> train, holdout = torch.randn(2, 500, 8, generator=torch.Generator().manual_seed(0))
        >>> layer = torch.nn.Linear(8, 8)
        >>> model = NetworkDenoiser(lambda z, t: layer(z), Schedule.linear(20), (8,), "sample")
        >>> monitor = byrote.Monitor(model, train, holdout)
        >>> "byrote/test_loss" in monitor.check(step=100)
        True
    """

    def __init__(
        self,
        model: Any,
        train: Any,
        holdout: Any = None,
        *,
        out: StrPath | None = None,
        patience: int = 2,
        resume: bool = False,
        overwrite: bool = False,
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
        resolution: Resolution | None = None,
        scheduler: str | None = None,
        negative_prompt: str | None = None,
        frames: int | None = None,
    ) -> None:
        if patience < 1:
            raise InputError(f"patience must be at least 1, got {patience}.")
        options = SweepOptions(
            tolerance=tolerance, samples=samples, first_look=first_look, loss_items=loss_items, steps=steps,
            guidance=guidance, prompt=prompt, captions=captions, conditions=conditions, groups=groups, space=space,
            seed=seed, shareable=shareable, trigger=trigger,
        )  # fmt: skip
        self._model = load(
            model, resolution=resolution, scheduler=scheduler, negative_prompt=negative_prompt, frames=frames
        )
        self._output_directory = out
        self._patience = patience
        self._overwrite = overwrite
        reference_set = ReferenceSet(train, holdout, groups, space, seed)
        self._evaluator = evaluator = CheckpointEvaluator(reference_set, self._model, options, ignore_progress)
        if not evaluator.assumptions_hold:  # fail early, while the data can still be split again
            raise InputError(explain_inconclusive([check for check in evaluator.assumption_checks if check.fired]))
        self._identity = redact_result(
            replace(evaluator.identity, settings=evaluator.identity.settings | {"monitor": True})
        )
        self.result: SweepResult | None = None
        if out is None:
            self._temporary_directory = tempfile.TemporaryDirectory()
            self._context = RunContext(directory=Path(self._temporary_directory.name))
            return
        with lock_output(out, self._identity, overwrite) as directory:
            self._context = RunContext(directory=get_work_directory(self._identity, directory))

            def read_saved_result() -> SweepResult | None:
                exists = (directory / RESULT_NAME).exists()
                return read_result_as(SweepResult, directory) if exists and not overwrite else None

            saved_result = process_group.run_on_rank_zero(read_saved_result)
        if saved_result and not resume:
            raise InputError(f"{out} holds the checks of a previous training run. Pass resume=True or overwrite=True.")
        self.result = saved_result and msgspec.convert(saved_result, SweepResult)

    def check(self, step: int) -> dict[str, float]:
        """Evaluate the model's current weights, and update `result` and the report.

        Checks at `step` or later, from before a restart, are discarded. Training will overwrite the weights, so a
        model that would be the best so far is confirmed immediately.

        Args:
            step: The current training step.

        Returns:
            Metrics for a logger. The keys are "byrote/" followed by train_loss, test_loss, overlap_kl, train_share,
            excess_bound, membership_auc, membership_tpr, near_copy_rate, copy_bound, copy_rate, fidelity or
            diversity where the inputs allow that metric, and by
            copying and recommended, whose values are 0.0 or 1.0.

        Raises:
            InputError: The model cannot be evaluated, as after divergence, or `out` cannot be written.
        """
        out = self._output_directory
        with nullcontext() if out is None else lock_output(out, self._identity, self._overwrite) as directory:
            self.result = result = redact_result(self._evaluate_step(step))
            if directory is not None:
                write_result(result, directory, self._overwrite)
                self._overwrite = False  # any other result found there from now on is newer, and must be kept
        latest = result.checkpoints[-1]
        metrics = {name: latest[name] for name in _METRIC_NAMES} | {
            "copy_rate": latest.copy_rate,
            "fidelity": latest.fidelity,
            "diversity": latest.diversity,
            "copying": latest.verdict == "copying",
            "recommended": latest.standing == "recommended",
        }
        return {f"byrote/{name}": float(value) for name, value in metrics.items() if value is not None}

    def _evaluate_step(self, step: int) -> SweepResult:
        evaluator = self._evaluator
        assert evaluator.model_evaluator is not None
        previous = [checkpoint for checkpoint in self._checkpoints if checkpoint.step < step]
        criteria = evaluator.get_criteria(len(previous) + 1)
        try:
            candidate = LazyCheckpoint(
                int(step),
                f"step {step}",
                evaluator.model_evaluator.compute_fingerprint(self._model),
                lambda: self._model,
            )
            *others, latest = assign_statuses(
                [*previous, evaluator.screen_checkpoint(candidate, self._context)], criteria
            )
            is_outranked = any(
                other.standing == "recommended" and get_rank_key(other) < get_rank_key(latest) for other in others
            )
            if latest.standing == "not_confirmed" and evaluator.has_holdout and not is_outranked:
                latest = evaluator.confirm_checkpoint(latest, candidate, criteria, self._context)
        except UnusableCheckpointError as error:
            raise InputError(f"The model cannot be measured at step {step}: {error}") from error
        evaluator.open_checkpoint_cache(candidate.content_hash, self._context).discard("samples-")
        return build_sweep_result(evaluator, self._identity, self._context, [*previous, latest])

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        return self.result.checkpoints if self.result else []

    @property
    def recommended_step(self) -> int | None:
        """The step of the best qualifying check, or None. It can decrease, because more checks widen the bounds."""
        return self.result.recommended_step if self.result else None

    @property
    def should_stop(self) -> bool:
        """Whether training should stop.

        True if the latest verdict is "copying" or its `copy_rate` reaches `tolerance`, or if each
        of the last `patience` checks has a significant excess of
        at least `tolerance` or ranks below the recommended checkpoint.
        """
        checkpoints, tolerance = self._checkpoints, self._evaluator.options.tolerance
        best = find_recommended(checkpoints)

        def has_not_improved(checkpoint: Checkpoint) -> bool:
            audit = checkpoint.audit
            if checkpoint.verdict == "biased" and audit is not None and (audit.excess or 0) >= tolerance:
                return True
            return best is not None and checkpoint.step > best.step and get_rank_key(checkpoint) > get_rank_key(best)

        recent = checkpoints[-self._patience :]
        is_copying = bool(recent) and (recent[-1].verdict == "copying" or (recent[-1].copy_rate or 0) >= tolerance)
        return is_copying or sum(map(has_not_improved, recent)) == self._patience
