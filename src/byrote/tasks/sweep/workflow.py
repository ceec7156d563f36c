"""Screening of all checkpoints of a run, and confirmation of the best."""

from dataclasses import replace
from typing import Any

from byrote.errors import InputError, UnusableCheckpointError
from byrote.features.reference import ReferenceSet
from byrote.runtime.context import RunContext
from byrote.runtime.progress import Progress
from byrote.runtime.results import CHECKPOINT_KEY_PREFIX
from byrote.tasks.sweep.evaluation import CheckpointEvaluator
from byrote.tasks.sweep.options import LoadOptions, SweepOptions
from byrote.tasks.sweep.results import Checkpoint, SweepResult
from byrote.tasks.sweep.run_directory import open_run
from byrote.tasks.sweep.selection import assign_statuses, get_rank_key
from byrote.tasks.sweep.sources import CheckpointSource, describe_skipped
from byrote.tasks.sweep.summary import build_sweep_result


class Sweep:
    """A sweep job. The constructor reads the inputs, checks the assumptions and sets `identity`; `run` evaluates."""

    def __init__(
        self, run: Any, train: Any, holdout: Any, load_options: LoadOptions, options: SweepOptions, progress: Progress
    ) -> None:
        try:
            self.source = source = open_run(run, options.space, load_options)
        except OSError as error:
            raise InputError(
                f"{error.filename or run} cannot be read ({error.strerror}). Check its permissions."
            ) from error
        if train is None:
            if source.train is None:
                raise InputError("The training set is missing. Pass it as --train.")
            train, holdout = source.train, source.holdout if holdout is None else holdout
        options = replace(options, trigger=options.trigger or source.trigger)
        reference_set = ReferenceSet(train, holdout, options.groups, options.space, options.seed)
        self.evaluator = _build_evaluator(reference_set, source, options, progress)
        self.candidates = source.candidates(self.evaluator.model_evaluator)
        if options.shareable:  # a file's name can describe the data
            self.candidates = [
                candidate if candidate.name == "final" else replace(candidate, name=f"step {candidate.step}")
                for candidate in self.candidates
            ]
        checkpoint_hashes = {
            f"{CHECKPOINT_KEY_PREFIX}{candidate.name}": candidate.content_hash
            for candidate in self.candidates
            if candidate.name != "final"
        }
        checkpoint_hashes = checkpoint_hashes or {
            candidate.name: candidate.content_hash for candidate in self.candidates
        }
        identity = self.evaluator.identity
        self.identity = replace(identity, input_hashes=identity.input_hashes | checkpoint_hashes)

    def run(self, context: RunContext) -> SweepResult:
        evaluator, source, skipped = self.evaluator, self.source, dict(self.source.skipped)
        # The base model is evaluated first, since checkpoints overwrite its weights.
        base = evaluator.screen_checkpoint(source.base, context) if source.base else None
        evaluated: dict[int, Checkpoint] = {}
        for candidate in self.candidates:
            try:
                evaluated[candidate.step] = evaluator.screen_checkpoint(candidate, context)
            except UnusableCheckpointError as error:
                skipped[candidate.step] = candidate.name, str(error)
        if not evaluated:
            raise InputError(f"No checkpoint could be measured. {' '.join(describe_skipped(skipped)[:3])}")
        criteria = evaluator.get_criteria(len(evaluated))
        candidates_by_step = {candidate.step: candidate for candidate in self.candidates}
        for checkpoint in sorted(assign_statuses(list(evaluated.values()), criteria), key=get_rank_key):
            if checkpoint.standing == "not_confirmed" and checkpoint.train_share is not None:
                try:
                    evaluated[checkpoint.step] = evaluator.confirm_checkpoint(
                        checkpoint, candidates_by_step[checkpoint.step], criteria, context
                    )
                except UnusableCheckpointError as error:
                    cause = "." if evaluator.options.shareable else f": {error}"
                    evaluated[checkpoint.step] = replace(checkpoint, flaw=f"It could not be confirmed{cause}")
                if criteria.decide_status(evaluated[checkpoint.step])[0] == "qualifies":
                    break
        if evaluator.options.shareable:  # an error can quote the data
            skipped = {step: (f"step {step}", "it could not be measured.") for step in skipped}
        return build_sweep_result(
            evaluator, self.identity, context, list(evaluated.values()), base, describe_skipped(skipped), source.notes
        )


def _build_evaluator(
    reference_set: ReferenceSet, source: CheckpointSource, options: SweepOptions, progress: Progress
) -> CheckpointEvaluator:
    """Build the evaluator from the first of the run's examples that can be compared with the real data."""
    errors = []
    for open_example in source.examples:
        try:
            return CheckpointEvaluator(reference_set, open_example(), options, progress)
        except UnusableCheckpointError as error:
            errors.append(error)
    raise errors[-1]
