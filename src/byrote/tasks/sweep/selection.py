"""Checkpoint selection: the acceptance criteria, and the ranking of the checkpoints that meet them."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from byrote.stats.sample_sizes import compute_simultaneous_z
from byrote.stats.significance import compute_wilson_interval
from byrote.tasks.audit.bias_tests import TrainShare
from byrote.tasks.audit.planning import compute_variance_floor, find_sample_count
from byrote.tasks.audit.results import POSITIVE_VERDICTS, AuditResult
from byrote.tasks.sweep.results import Checkpoint, CheckpointStatus

MIN_CONFIRMATION_SAMPLES = 500  # fewer could miss a copy rate of 1 in 150, however tight their bound
# Guards on observed copies, which more samples of the same model would not undo.
_PERSISTENT_GUARDS = ("verbatim_matches", "few_near_copies", "few_repeated_copies", "few_partial_copies")
# The tail test also triggers on a uniform shift toward the training set, which the tolerance covers. It indicates
# approximate copies if the leak list has this many items, the minimum length for an even split.
_MIN_LEAK_COUNT = 10


@dataclass(frozen=True)
class AcceptanceCriteria:
    tolerance: float
    sample_count: int | None  # of a full confirmation; None if each checkpoint is a set of samples
    checkpoint_count: int
    assumptions_hold: bool = True

    @property
    def z(self) -> float:
        return compute_simultaneous_z(self.checkpoint_count)

    def compute_excess_bound(self, audit: AuditResult) -> float:
        return _get_train_share(audit).compute_excess_bound(self.z)

    def find_rejection_reason(self, audit: AuditResult) -> tuple[CheckpointStatus, str] | None:
        """Find a reason to stop a confirmation early. Stopping early never passes a checkpoint."""
        if failure := self._find_failure(audit):
            return "fails", failure
        if audit.train_share is None:
            return "not_confirmed", ""
        if not self.assumptions_hold:
            return "unproven", "No copying was found, but a failed assumption check prevents a pass."
        if guard_status := self._find_triggered_guard(audit, _PERSISTENT_GUARDS):
            return guard_status
        share, planned_count = _get_train_share(audit), self.sample_count or audit.n_generated
        if planned_count < MIN_CONFIRMATION_SAMPLES:
            return "unproven", f"{planned_count:,} samples are too few to rule out copying."
        effective_size = 1 / (1 / planned_count + compute_variance_floor(share, audit.n_generated) / 2)
        best_case = replace(share, observed=share.interval[0], effective_size=effective_size)
        return self._reject_wide_bound(audit) if best_case.compute_excess_bound(self.z) >= self.tolerance else None

    def _find_failure(self, audit: AuditResult) -> str:
        """Find evidence that sampling noise does not explain. If an assumption is violated, only copies count."""
        failing_check_names = ["foreign_samples"]
        if self.assumptions_hold:
            failing_check_names += ["closeness_rate"] + ["tail"] * (len(audit.leaks) >= _MIN_LEAK_COUNT)
        for check in audit.checks:
            if check.fired and (check.kind == "copy" or check.name in failing_check_names):
                return check.evidence
        if audit.excess is None or not self.assumptions_hold:
            return ""
        share = _get_train_share(audit)
        lower_bound = share.compute_excess(compute_wilson_interval(share.observed, share.effective_size, self.z)[0])
        reason = f"The excess is {audit.excess:.1%}, and at least {lower_bound:.1%}, which exceeds the tolerance."
        return reason * (lower_bound >= self.tolerance)

    def _find_triggered_guard(
        self, audit: AuditResult, guard_names: Container[str]
    ) -> tuple[CheckpointStatus, str] | None:
        for check in audit.checks:
            if check.fired and check.name in guard_names:
                return "unproven", f"{check.evidence} That does not prove a failure, but it prevents a pass."
        return None

    def decide_status(self, checkpoint: Checkpoint) -> tuple[CheckpointStatus, str]:
        audit = checkpoint.audit
        if checkpoint.flaw:
            return "fails", checkpoint.flaw
        if audit is None:
            return "not_confirmed", ""
        if rejection := self.find_rejection_reason(audit):
            return rejection
        if not checkpoint.confirming or audit.n_generated < (self.sample_count or 0):
            return "not_confirmed", "There is no evidence against it so far."
        if guard_status := self._find_triggered_guard(audit, _list_guards(audit)):
            return guard_status
        if self.compute_excess_bound(audit) >= self.tolerance:
            return self._reject_wide_bound(audit)
        return "qualifies", f"No copying, and an excess of at most {self.compute_excess_bound(audit):.1%}."

    def compute_copy_interval(self, checkpoint: Checkpoint) -> tuple[float, float]:
        """Bound the highest copy rate of `checkpoint.subject`, for all checkpoints simultaneously."""
        intervals = (compute_wilson_interval(each.copy_rate, each.n_samples, self.z) for each in checkpoint.subject)
        lower_bounds, upper_bounds = zip(*intervals, strict=True)
        return max(lower_bounds), max(upper_bounds)

    def decide_subject_status(
        self, checkpoint: Checkpoint, earlier: Sequence[Checkpoint]
    ) -> tuple[CheckpointStatus, str]:
        """Decide without a holdout. An overfitted model blurs its copies, so a later, lower rate is no recovery."""
        if failure := checkpoint.flaw or (checkpoint.audit and self._find_failure(checkpoint.audit)):
            return "fails", failure
        lower_bound, upper_bound = self.compute_copy_interval(checkpoint)
        rate_text = f"{checkpoint.copy_rate:.1%} of its samples are close copies"
        if lower_bound >= self.tolerance:
            return "fails", f"{rate_text}, and at least {lower_bound:.1%}."
        for other in sorted(earlier, key=lambda other: (other.verdict != "copying", -(other.copy_rate or 0))):
            has_failed = other.verdict == "copying" or self.compute_copy_interval(other)[0] >= self.tolerance
            if has_failed or (other.copy_rate or 0) >= self.tolerance:
                reason = f"It was trained past step {other.step:,}, of which {other.copy_rate:.1%} are close copies."
                return "fails" if has_failed else "unproven", reason
        if upper_bound >= self.tolerance or not self.assumptions_hold:
            return "unproven", f"{rate_text}, and up to {upper_bound:.1%} could be."
        return "qualifies", f"{rate_text}, and at most {upper_bound:.1%}."

    def _reject_wide_bound(self, audit: AuditResult) -> tuple[CheckpointStatus, str]:
        return (
            "unproven",
            f"The excess is {audit.excess:.1%}, and could be as high as {self.compute_excess_bound(audit):.1%}.",
        )

    def is_underpowered(self, audit: AuditResult) -> bool:
        """Test whether only the width of its bound prevents a checkpoint from qualifying."""
        return not self._find_triggered_guard(audit, _list_guards(audit)) and (audit.excess or 0) < self.tolerance

    def find_required_sample_count(self, audit: AuditResult) -> int | None:
        """Find the sample count that would qualify, assuming the same excess. None if no count would."""
        count = find_sample_count(_get_train_share(audit), audit.n_generated, self.tolerance, self.z)
        if count is None or not self.is_underpowered(audit):
            return None
        return max(math.ceil(1.2 * count / 250) * 250, MIN_CONFIRMATION_SAMPLES)


def _list_guards(audit: AuditResult) -> list[str]:
    """List the names of all guards except `wide_interval`, which the sweep's own bound replaces."""
    return [check.name for check in audit.checks if check.kind == "guard" and check.name != "wide_interval"]


def _get_train_share(audit: AuditResult) -> TrainShare:
    return TrainShare(audit.train_share or 0, audit.expected_share or 0, audit.effective_samples or 1, 1, 1)


def get_rank_key(checkpoint: Checkpoint) -> tuple[float, int]:
    """Get the sort key, lower is better: the test loss, the overlap KL, or without a holdout the fidelity."""
    if checkpoint.subject:
        return -(checkpoint.fidelity or 0), -checkpoint.step
    metrics = checkpoint.test_loss, checkpoint.overlap_kl
    return next((value for value in metrics if value is not None), math.inf), checkpoint.step


def assign_statuses(checkpoints: Sequence[Checkpoint], criteria: AcceptanceCriteria) -> list[Checkpoint]:
    """Return the checkpoints with their statuses. The best of those that qualify is recommended."""
    classified: list[Checkpoint] = []
    for checkpoint in checkpoints:
        if checkpoint.subject:
            status, reason = criteria.decide_subject_status(checkpoint, [each for each in classified if each.subject])
            inherited_bounds = [
                each.copy_bound or 0 for each in classified if (each.copy_rate or 0) >= criteria.tolerance
            ]
            copy_bound = max([criteria.compute_copy_interval(checkpoint)[1], *inherited_bounds])
            classified.append(replace(checkpoint, standing=status, why=reason, copy_bound=copy_bound))
            continue
        status, reason = criteria.decide_status(checkpoint)
        bound = (
            criteria.compute_excess_bound(checkpoint.audit)
            if checkpoint.audit and checkpoint.train_share is not None
            else None
        )
        classified.append(replace(checkpoint, standing=status, why=reason, excess_bound=bound))
    best = min(
        (checkpoint for checkpoint in classified if checkpoint.standing == "qualifies"), key=get_rank_key, default=None
    )
    return [
        replace(checkpoint, standing="recommended") if checkpoint is best else checkpoint for checkpoint in classified
    ]


def find_recommended(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((checkpoint for checkpoint in checkpoints if checkpoint.standing == "recommended"), None)


def find_closest(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Find the checkpoint closest to qualifying, excluding those that copy or have a `flaw`."""
    candidates = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.excess_bound is not None and checkpoint.verdict != "copying" and not checkpoint.flaw
    ]
    return min(
        candidates, key=lambda checkpoint: (checkpoint.standing == "fails", checkpoint.excess_bound), default=None
    )


def find_minimum(checkpoints: Sequence[Checkpoint], metric: str) -> Checkpoint | None:
    return min(
        (checkpoint for checkpoint in checkpoints if checkpoint[metric] is not None),
        key=lambda checkpoint: checkpoint[metric],
        default=None,
    )


def find_bias_onset(checkpoints: Sequence[Checkpoint]) -> int | None:
    last_negative_step = max(
        (checkpoint.step for checkpoint in checkpoints if checkpoint.verdict not in POSITIVE_VERDICTS), default=-1
    )
    return min((checkpoint.step for checkpoint in checkpoints if checkpoint.step > last_negative_step), default=None)
