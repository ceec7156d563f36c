"""The text of a sweep's conclusion, with the recommended action."""

from collections.abc import Sequence
from itertools import takewhile

from byrote.tasks.sweep.results import Checkpoint
from byrote.tasks.sweep.selection import AcceptanceCriteria, find_closest, find_recommended, get_rank_key

_FEASIBLE_SAMPLE_FACTOR = 5  # multiple of the current sample count


def describe_recommendation(checkpoints: Sequence[Checkpoint], criteria: AcceptanceCriteria) -> str:
    """Describe the recommendation. `checkpoints` must come from `assign_statuses`."""
    recommended = find_recommended(checkpoints)
    if recommended is None or recommended.audit is None:
        return _describe_no_recommendation(checkpoints, criteria)
    text = (
        f"Use {recommended.name}. Its {recommended.audit.n_generated:,} samples show no copying, and with 95% "
        f"confidence at most {recommended.excess_bound:.1%} of them are attributable to training items (the tolerance "
        f"is {criteria.tolerance:.0%})."
    )
    best = min(checkpoints, key=get_rank_key)
    if best is recommended:
        return f"{text} It also has the lowest {'overlap KL' if best.test_loss is None else 'test loss'}."
    if recommended.test_loss is None or not best.test_loss:
        text += f" {best.name} has a lower overlap KL, but does not qualify:"
    else:
        relative_increase = recommended.test_loss / best.test_loss - 1
        text += f" Its test loss is {relative_increase:.1%} above that of {best.name}, which does not qualify:"
    unproven_checkpoints = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.standing == "unproven" and get_rank_key(checkpoint) < get_rank_key(recommended)
    ]
    advice = _describe_required_samples(unproven_checkpoints, criteria)
    return f"{text} {best.why[:1].lower()}{best.why[1:]} {advice}".strip()


def _describe_no_recommendation(checkpoints: Sequence[Checkpoint], criteria: AcceptanceCriteria) -> str:
    retrain_advice = "Save checkpoints earlier and more often, remove duplicates, or train on more data."
    if (closest := find_closest(checkpoints)) is None or closest.audit is None:
        failed_checkpoints = [
            checkpoint for checkpoint in checkpoints if checkpoint.flaw and checkpoint.verdict != "copying"
        ]
        findings = [
            describe_copying(checkpoints),
            *(f"{checkpoint.name}: {checkpoint.flaw}" for checkpoint in failed_checkpoints[-1:]),
            retrain_advice,
        ]
        return f"No checkpoint qualifies. {' '.join(filter(None, findings))}"
    unproven_checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.standing == "unproven"]
    if not (advice := _describe_required_samples(unproven_checkpoints, criteria)):
        if closest.standing == "fails" or (closest.audit.excess or 0) >= criteria.tolerance:
            advice = retrain_advice
        elif criteria.is_underpowered(closest.audit):
            advice = (
                "More samples would not be conclusive: the real data is too small, or the samples are too similar to "
                "each other, for this tolerance. Hold out more data, or raise --tolerance."
            )
        else:
            advice = "Inspect its closest pairs."
    return f"No checkpoint qualifies. The closest is {closest.name}. {closest.why} {advice}"


def describe_copying(checkpoints: Sequence[Checkpoint]) -> str:
    """Describe which checkpoints copy. Returns "" if none does."""
    copying_checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.verdict == "copying"]
    if not copying_checkpoints:
        return ""
    first_name = copying_checkpoints[0].name
    return f"Copying was found in {len(copying_checkpoints)} of {len(checkpoints)} checkpoints, first in {first_name}."


def _describe_required_samples(unproven_checkpoints: Sequence[Checkpoint], criteria: AcceptanceCriteria) -> str:
    """Describe the samples required for the best feasible checkpoint, or else for the one that requires the fewest."""
    requirements = []
    for checkpoint in unproven_checkpoints:
        if checkpoint.audit and (required_count := criteria.find_required_sample_count(checkpoint.audit)):
            current_count = criteria.sample_count or checkpoint.audit.n_generated
            requirements.append(
                (
                    max(required_count, _FEASIBLE_SAMPLE_FACTOR * current_count),
                    get_rank_key(checkpoint),
                    max(required_count, 2 * current_count),
                    checkpoint.name,
                )
            )
    if not requirements:
        return ""
    *_, required_count, name = min(requirements)
    option_hint = f" (--samples {required_count})" if criteria.sample_count else ""
    return f"About {required_count:,} samples could give a conclusive result for {name}{option_hint}."


def describe_run_without_holdout(checkpoints: Sequence[Checkpoint], base: Checkpoint | None) -> str:
    limitation = "Without a holdout, memorization cannot be ruled out. Create one with byrote split before training."
    worst = max(checkpoints, key=lambda checkpoint: checkpoint.near_copy_rate or 0)
    base_clause = f", against {base.near_copy_rate:.1%} for the base model" if base else ""
    if not worst.near_copy_rate:
        return (
            f"No near-copies were detected{base_clause}. Approximate copies can go undetected, so inspect the closest "
            f"pairs. {limitation}"
        )
    rate_text = f"The near-copy rate peaks at {worst.near_copy_rate:.1%} of samples in {worst.name}{base_clause}."
    if not (finding := describe_copying(checkpoints)):
        return f"{rate_text} That is too low to rule out chance, so inspect the closest pairs. {limitation}"
    earlier_names = [
        checkpoint.name for checkpoint in takewhile(lambda checkpoint: checkpoint.verdict != "copying", checkpoints)
    ]
    previous_clause = f" The last checkpoint before that is {earlier_names[-1]}." if earlier_names else ""
    return f"{finding}{previous_clause} {rate_text} {limitation}"


def describe_fine_tune(checkpoints: Sequence[Checkpoint], base: Checkpoint | None, tolerance: float) -> str:
    """Describe the recommendation for a fine-tune on images without a holdout."""
    sentences = []
    if best := find_recommended(checkpoints):
        ranking = "It is the latest" if best.fidelity is None else "It has the best fidelity"
        sentences.append(
            f"Use {best.name}. {ranking} of the checkpoints whose close copies are below {tolerance:.0%} of samples: "
            f"with 95% confidence at most {best.copy_bound:.1%}."
        )
        if base and base.fidelity and best.fidelity and best.fidelity <= base.fidelity:
            sentences.append("Its fidelity is no better than the base model's, so it may not have learned the subject.")
    else:
        first = checkpoints[0]
        advice = (
            "Save checkpoints earlier, or train on more images."
            if (first.copy_rate or 0) >= tolerance or first.standing == "fails"
            else "More samples could give a conclusive result."
        )
        sentences.append(f"No checkpoint qualifies. The earliest is {first.name}. {first.why} {advice}")
    worst = max(checkpoints, key=lambda checkpoint: checkpoint.copy_rate or 0)
    base_clause = f", against {base.copy_rate:.1%} for the base model" if base else ""
    sentences.append(f"Close copies peak at {worst.copy_rate:.1%} in {worst.name}{base_clause}.")
    sentences.append(
        "Without a holdout, it cannot be known whether samples are closer to these images than to others of the "
        "subject, or what the weights reveal to other prompts."
    )
    return " ".join(sentences)
