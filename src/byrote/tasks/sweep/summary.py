"""Assembly of a sweep's result from the evaluated checkpoints."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from byrote.copies.matches import escape_id
from byrote.data.images import Images, encode_data_uri
from byrote.data.samples import Note
from byrote.runtime.context import RunContext
from byrote.runtime.results import RunIdentity
from byrote.tasks.audit.verdict import explain_inconclusive
from byrote.tasks.sweep.advice import (
    describe_copying,
    describe_fine_tune,
    describe_recommendation,
    describe_run_without_holdout,
)
from byrote.tasks.sweep.evaluation import CheckpointEvaluator
from byrote.tasks.sweep.membership import compute_membership_scores, evaluate_attack
from byrote.tasks.sweep.results import Checkpoint, Risk, SweepResult
from byrote.tasks.sweep.selection import assign_statuses, find_bias_onset, find_minimum, find_recommended
from byrote.tasks.sweep.streams import CONFIRMATION

_MAX_RISK_COUNT, _MAX_PREVIEW_COUNT = 100, 12
_MAX_BASELINE_AUC = 0.56


def build_sweep_result(
    evaluator: CheckpointEvaluator,
    identity: RunIdentity,
    context: RunContext,
    evaluated: Sequence[Checkpoint],
    base: Checkpoint | None = None,
    skipped: Sequence[str] = (),
    notes: Sequence[Note] = (),
) -> SweepResult:
    criteria = evaluator.get_criteria(len(evaluated))
    model_evaluator, splits = evaluator.model_evaluator, evaluator.reference_set.splits
    scores_by_step = _compute_scores_by_step(evaluator, evaluated, base, context)
    checkpoints = assign_statuses(
        [_add_attack_metrics(evaluator, checkpoint, scores_by_step.get(checkpoint.step)) for checkpoint in evaluated],
        criteria,
    )
    recommended, lowest_loss = find_recommended(checkpoints), find_minimum(checkpoints, "test_loss")
    lowest_kl, risk_checkpoint = find_minimum(checkpoints, "overlap_kl"), recommended or lowest_loss
    coverage = (
        model_evaluator.conditioning.compute_coverage(CONFIRMATION, evaluator.sample_count or 0)
        if model_evaluator and evaluator.has_holdout
        else None
    )
    if not evaluator.assumptions_hold:
        cause = explain_inconclusive([check for check in evaluator.assumption_checks if check.fired])
        reason = " ".join(filter(None, ["No checkpoint can pass.", cause, describe_copying(checkpoints)]))
    elif evaluator.subject_evaluator and all(checkpoint.subject for checkpoint in checkpoints):
        reason = describe_fine_tune(checkpoints, base, criteria.tolerance)
        notes = [*notes, *evaluator.subject_evaluator.notes]
    elif not evaluator.has_holdout:
        reason = describe_run_without_holdout(checkpoints, base)
    else:
        reason = describe_recommendation(checkpoints, criteria)
    if recommended and coverage is not None and coverage < 1:
        advice = "" if evaluator.options.prompts else f" --samples {sum(map(len, splits))} covers them all."
        displayed_coverage = min(coverage, 0.999)  # must not round to 100%
        reason += (
            f" The samples cover the captions of {displayed_coverage:.1%} of the training set; other items may be "
            f"copied.{advice}"
        )
    if skipped:
        reason += f" {len(skipped)} of the run's checkpoints could not be measured."
    loss_cost = None
    if recommended and lowest_loss:
        loss_cost = recommended.test_loss - lowest_loss.test_loss  # type: ignore[operator]
    return SweepResult(
        **vars(identity),
        recommended_step=recommended.step if recommended else None,
        reason=reason,
        test_loss_cost=loss_cost,
        test_loss_min_step=lowest_loss.step if lowest_loss else None,
        overlap_kl_min_step=lowest_kl.step if lowest_kl else None,
        bias_onset_step=find_bias_onset(checkpoints),
        checkpoints=checkpoints,
        base=base,
        n_train=len(splits[0]),
        n_holdout=sum(map(len, splits[1:])),
        premises=evaluator.assumption_checks,
        loss_steps=model_evaluator.loss_steps if model_evaluator else [],
        loss_items=[len(rows) for rows in model_evaluator.loss_rows] if model_evaluator else [],
        caption_coverage=coverage,
        at_risk_step=risk_checkpoint.step if risk_checkpoint and scores_by_step else None,
        at_risk=_list_items_at_risk(evaluator, scores_by_step.get(risk_checkpoint.step)) if risk_checkpoint else [],
        skipped=list(skipped),
        notes=list(notes),
    )


def _compute_scores_by_step(
    evaluator: CheckpointEvaluator, checkpoints: Sequence[Checkpoint], base: Checkpoint | None, context: RunContext
) -> dict[int, np.ndarray]:
    """Compute the membership scores of each checkpoint.

    An item's difficulty is calibrated on the base model. Without one, the baseline is the last checkpoint at up to a
    quarter of the steps that has no loss gap of its own, which would cancel the later gap.
    """
    if not (evaluator.has_holdout and evaluator.model_evaluator):
        return {}
    losses_by_step = {
        checkpoint.step: cached_losses
        for checkpoint in checkpoints
        if (cached_losses := evaluator.load_losses(checkpoint, context)) is not None
    }
    in_train = evaluator.model_evaluator.pooled_rows < len(evaluator.reference_set.train)
    base_losses = evaluator.load_losses(base, context) if base else None
    baseline_steps = [
        step
        for step, losses in losses_by_step.items()
        if evaluate_attack(compute_membership_scores(losses, None), in_train, None)[0] < _MAX_BASELINE_AUC
    ]
    scores_by_step = {}
    for step, losses in losses_by_step.items():
        early_losses = [losses_by_step[earlier] for earlier in baseline_steps if earlier <= step / 4 and earlier < step]
        scores_by_step[step] = compute_membership_scores(
            losses, early_losses[-1] if early_losses and base_losses is None else base_losses
        )
    return scores_by_step


def _add_attack_metrics(
    evaluator: CheckpointEvaluator, checkpoint: Checkpoint, scores: np.ndarray | None
) -> Checkpoint:
    if scores is None or evaluator.model_evaluator is None:
        return checkpoint
    rows, group_codes = evaluator.model_evaluator.pooled_rows, evaluator.reference_set.group_codes
    auc, tpr = evaluate_attack(
        scores, rows < len(evaluator.reference_set.train), None if group_codes is None else group_codes[rows]
    )
    return replace(checkpoint, membership_auc=auc, membership_tpr=tpr)


def _list_items_at_risk(evaluator: CheckpointEvaluator, scores: np.ndarray | None) -> list[Risk]:
    if scores is None or evaluator.model_evaluator is None:
        return []
    train, rows = evaluator.reference_set.train, evaluator.model_evaluator.loss_rows[0].tolist()
    includes_data = not evaluator.options.shareable
    risks: list[Risk] = []
    for index in np.argsort(-scores[: len(rows)], kind="stable")[:_MAX_RISK_COUNT]:
        row, holdout_fraction = rows[index], float(np.mean(scores[len(rows) :] >= scores[index]))
        image_uri = (
            encode_data_uri(train.open(row))
            if includes_data and isinstance(train, Images) and len(risks) < _MAX_PREVIEW_COUNT
            else ""
        )
        risks.append(
            Risk(escape_id(train.ids[row]) if includes_data else row, float(scores[index]), holdout_fraction, image_uri)
        )
    return risks
