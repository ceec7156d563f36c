"""The verdict that follows from the checks, with its reason and the recommended action."""

from byrote.tasks.audit.assumptions import AssumptionCheck
from byrote.tasks.audit.bias_tests import MIN_EXCESS, TrainShare
from byrote.tasks.audit.guards import MAX_EXCESS_BOUND
from byrote.tasks.audit.planning import RequiredSizes
from byrote.tasks.audit.results import POSITIVE_VERDICTS, AuditResult, Check, Verdict

_MARGINAL_P = 0.002  # an assumption check with a p-value above this may have failed by chance
_SECONDARY_P = 0.001
COPY_GUARDS = ("verbatim_matches", "few_near_copies", "few_repeated_copies", "near_copies_of_both")
_RESPLIT_ADVICE = "Split the data at random before training, and preprocess both sets the same way."
_INSPECT_ADVICE = "Inspect the closest pairs; more samples or a larger holdout would give a conclusive result."
# In order of priority: the reason reports the first triggered check.
_FINDING_AND_ADVICE_BY_CHECK = {
    "separate_sets": ("The holdout overlaps the training set.", "Remove the shared items from the holdout."),
    "same_processing": (
        "The holdout is distributed differently from the training set, so it is not a valid baseline.",
        f"It may have been resized, compressed or collected differently. {_RESPLIT_ADVICE}",
    ),
    "well_mixed": (
        "The training set and the holdout are not consistent with a random split.",
        f"If they were split by group, such as patient or video, pass --groups. Otherwise: {_RESPLIT_ADVICE}",
    ),
    "near_copies_of_both": (
        "Samples also nearly copy holdout items.",
        "The model may have been trained on the holdout, or the two sets may be swapped. Use a holdout that the model "
        "never saw.",
    ),
    "leans_on_holdout": (
        "Samples are closer to the holdout than to the training set.",
        "Check that --train and --holdout are not swapped.",
    ),
    "few_repeated_copies": (
        "Samples repeat training items, but too few items to prove systematic copying.",
        _INSPECT_ADVICE,
    ),
    "verbatim_matches": (
        "Some samples exactly match real items, but too few to prove systematic copying.",
        _INSPECT_ADVICE,
    ),
    "few_near_copies": (
        "Some samples nearly copy training items, but too few to prove systematic copying.",
        _INSPECT_ADVICE,
    ),
    "few_partial_copies": (
        "Some samples share parts with real items, but that does not prove systematic copying of the training set.",
        _INSPECT_ADVICE,
    ),
    "planted_control": ("This feature space does not detect copies reliably.", "Try another --space."),
    "foreign_samples": (
        "The samples are out of distribution: too far from the real data for copies to be detected.",
        "Check that all three sets have the same scale and encoding.",
    ),
}


def decide_verdict(
    checks: list[Check],
    assumption_checks: list[AssumptionCheck],
    share: TrainShare,
    sizes: RequiredSizes,
    copy_count: int,
) -> tuple[Verdict, str]:
    triggered_by_kind = {
        kind: [check for check in checks if check.fired and check.kind == kind]
        for kind in ("copy", "premise", "bias", "guard")
    }
    if triggered_by_kind["copy"]:
        return "copying", (
            f"The model reproduces training items. {triggered_by_kind['copy'][0].evidence} Do not release it or its "
            "samples as they are: remove the copies with `byrote filter`, remove duplicates from the training set with "
            "`byrote dedup`, stop training earlier, or train on more data."
        )
    if triggered_by_kind["premise"] and not (
        triggered_by_kind["bias"] and _exceeds_imbalance(share, assumption_checks)
    ):
        return "inconclusive", explain_inconclusive(triggered_by_kind["premise"])
    if triggered_by_kind["bias"]:
        return "biased", (
            "Samples are closer to the training set than to the holdout, which the model never saw. "
            f"{triggered_by_kind['bias'][0].evidence} Inspect the closest pairs, and try an earlier checkpoint or more "
            "training data."
        )
    if triggered_guards := [check for check in triggered_by_kind["guard"] if check.name != "wide_interval"]:
        return "inconclusive", explain_inconclusive(triggered_guards)
    if triggered_by_kind["guard"]:
        return "inconclusive", _explain_wide_bound(share, sizes)
    finding = "Samples are no closer to the training set than to the holdout, which the model never saw."
    if share.is_significant:
        finding = (
            "Samples are closer to the training set than to the holdout, but the excess is below the "
            f"{MIN_EXCESS:.0%} threshold for failing the audit."
        )
    if copy_count:
        finding += f" {copy_count:,} match a training item, which chance or duplicates in the real data can explain."
    return "no_bias_detected", (
        f"{finding} With 95% confidence, at most {share.excess_bound:.1%} of them are attributable to training "
        "items. This applies to these samples only: audit again after more training, or with other prompts."
    )


def should_supersede(secondary: AuditResult, primary: AuditResult, isolation_threshold: float) -> bool:
    """Test whether the audit in a secondary space has a finding that the primary audit lacks.

    To limit the false positives from multiple testing, the finding needs a smaller p-value than usual, or a new match
    that scores below `isolation_threshold`.
    """
    triggered_checks = [check for check in secondary.checks if check.fired and check.name != "partial_copy"]
    is_significant = any(
        check.kind in ("copy", "bias") and (check.p_value or 0) <= _SECONDARY_P for check in triggered_checks
    )
    has_new_verbatim = secondary.verbatim_train > primary.verbatim_train
    new_scores = [pair.score for pair in secondary.closest if has_new_verbatim or not pair.verbatim]
    is_isolated = min(new_scores, default=1) < isolation_threshold
    if any(check.kind == "copy" for check in triggered_checks):
        return is_significant or is_isolated
    if secondary.verdict == "biased" and is_significant:
        return primary.verdict not in POSITIVE_VERDICTS
    return (
        primary.verdict == "no_bias_detected"
        and is_isolated
        and any(check.name in COPY_GUARDS for check in triggered_checks)
    )


def _explain_wide_bound(share: TrainShare, sizes: RequiredSizes) -> str:
    options = [f"about {sizes.sample_count:,} samples"] if sizes.sample_count else []
    options += [f"a holdout of about {sizes.holdout_count:,} independent items"] if sizes.holdout_count else []
    if not options:
        advice = "Neither more samples nor a larger holdout is enough alone: use both, and more diverse samples."
    else:
        advice = f"For a conclusive result, use {' or '.join(options)}."
        advice += " More samples alone would not be enough." * (sizes.sample_count is None)
    return (
        "No test found that samples copy the training set or are closer to it than to the holdout, but there is too "
        f"little evidence to pass. With 95% confidence, at most {min(share.excess_bound, 1):.1%} of the samples are "
        f"attributable to training items, and a pass requires {MAX_EXCESS_BOUND:.0%} or less. {advice}"
    )


def _exceeds_imbalance(share: TrainShare, assumption_checks: list[AssumptionCheck]) -> bool:
    """Test whether the excess is far larger than marginally violated assumptions could explain."""
    violated_assumptions = [assumption for assumption in assumption_checks if assumption.check.fired]
    are_marginal = all((assumption.check.p_value or 0) > _MARGINAL_P for assumption in violated_assumptions)
    return are_marginal and share.compute_excess(share.interval[0]) >= 0.2 + 3 * max(
        assumption.imbalance for assumption in violated_assumptions
    )


def explain_inconclusive(triggered_checks: list[Check]) -> str:
    check = min(triggered_checks, key=lambda check: list(_FINDING_AND_ADVICE_BY_CHECK).index(check.name))
    finding, advice = _FINDING_AND_ADVICE_BY_CHECK[check.name]
    return f"{finding} {check.evidence} {advice}"
