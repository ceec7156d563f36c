"""Text about audits, sweeps, splits and lab runs that the page and the terminal share."""

from collections import Counter
from typing import Any

from byrote.lab.results import LabResult
from byrote.tasks.audit.results import AuditResult
from byrote.tasks.split.results import SplitResult
from byrote.tasks.sweep.results import Checkpoint, SweepResult
from byrote.tasks.sweep.selection import find_closest as find_closest

# Readers mistake "bias" for fairness, so no headline uses the word.
_AUDIT_HEADLINES = {
    "copying": "The model copies training data",
    "biased": "Samples are closer to the training set than to the holdout",
    "inconclusive": "This audit cannot rule out memorization",
    "no_bias_detected": "No memorization was detected in these samples",
}
_TAIL_HEADLINE = "Some samples are closer to the training set than chance explains"
BIASED_DEFINITION = (
    'The verdict "biased" means that samples are closer to the training set than to the holdout. '
    "It is unrelated to fairness."
)

KIND_LABELS = {"verbatim": "exact copy", "near": "near-copy", "partial": "partial copy"}
REMOVAL_ADVICE = (
    "byrote filter removes the copies from the samples; byrote dedup removes duplicates from a training set."
)

CHECK_TITLES = {
    "verbatim": "Exact copies",
    "near_copy": "Near-copies",
    "verbatim_rate": "Exact copies, compared with new real data",
    "repeated_copies": "Training items copied many times",
    "few_repeated_copies": "No training item is repeated",
    "near_copy_rate": "Near-copies, compared with new real data",
    "share": "Train share above chance",
    "tail": "The closest items are in the training set",
    "closeness_rate": "Close samples, compared with new real data",
    "separate_sets": "The training set and the holdout are disjoint",
    "same_processing": "The training set and the holdout are similar",
    "well_mixed": "The split is consistent with a random one",
    "wide_interval": "There is enough evidence",
    "verbatim_matches": "No exact match is unexplained",
    "few_near_copies": "No near-copy is unexplained",
    "partial_copy": "Partial copies",
    "few_partial_copies": "No partial copy is unexplained",
    "near_copies_of_both": "The holdout is not copied",
    "leans_on_holdout": "Samples are not closer to the holdout",
    "foreign_samples": "Samples are in distribution",
    "planted_control": "Positive controls are detected",
}


def format_audit_headline(result: AuditResult) -> str:
    """State what the audit found. The tail tests can give the verdict "biased" while the train share is at chance."""
    if result.verdict == "biased" and not any(check.fired and check.name == "share" for check in result.checks):
        return _TAIL_HEADLINE
    return _AUDIT_HEADLINES[result.verdict]


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the plural of a regular `noun`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_copy_kinds(result: AuditResult) -> str:
    """Format the number of copies of each kind. Return "" if there are none, or if `result` did not record them."""
    counts = Counter[str](result.samples.kind)
    return ", ".join(format_count(counts[kind], label) for kind, label in KIND_LABELS.items() if counts[kind])


def format_exact_match_scope(result: AuditResult) -> str:
    """Qualify `verbatim_train` if it counts the matches of a secondary space, which covers only some columns."""
    is_secondary = result.samples.kind and result.verbatim_train > result.samples.kind.count("verbatim")
    return " in the compared columns" if is_secondary else ""


def explain_copies(result: AuditResult) -> str:
    """Reconcile the copies of `result` with a verdict other than "copying". Return "" if there is no conflict."""
    if not result.near_copies or result.verdict == "copying":
        return ""
    if result.verdict == "no_bias_detected":
        return (
            "The audit passes despite these copies: chance or duplicates in the real data explain this many, so "
            "a model that memorized nothing would produce them too."
        )
    return "These copies do not prove that the model copies systematically. Review them before you release the samples."


def format_lab_finding(result: LabResult) -> str:
    def count_earlier_runs(attribute: str) -> int:
        """Count the runs in which the position `attribute` precedes the test loss minimum."""
        return sum((at := getattr(run, attribute)) is not None and at < run.test_loss_min_at for run in result.runs)

    unfinished_count = sum(run.test_loss_min_at == run.points[-1].at for run in result.runs)
    caveat = f" In {unfinished_count}, the test loss is lowest at the last point, so its minimum may come later."
    return (
        f"The overlap KL reaches its minimum before the test loss in {count_earlier_runs('overlap_kl_min_at')} of "
        f"{len(result.runs)} runs. In {count_earlier_runs('bias_onset_at')}, samples are closer to the training set "
        "than to the holdout before the test loss minimum."
    ) + caveat * bool(unfinished_count)


def list_lab_deviations(settings: dict[str, Any]) -> list[str]:
    """List where a run's method, and not only its size, deviates from the paper."""
    steps, patch = settings.get("sampler_steps", 500), settings.get("patch", 1)
    deviations = {
        f"Sampling takes {steps} steps, concentrated where symbols are decided, not the paper's 500.": steps < 500,
        f"A token is a patch of {patch} x {patch} pixels, not the paper's single pixel.": patch > 1,
        "Training samples noise levels mostly where symbols are decided, not uniformly.": settings.get("focus"),
    }
    return [text for text, applies in deviations.items() if applies]


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("years", 31_557_600), ("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def get_sweep_style(result: SweepResult) -> str:
    """Get the verdict whose color the sweep's headline uses."""
    if result.recommended_step is not None:
        return "no_bias_detected"
    return "copying" if count_verdicts(result, "copying") else "inconclusive"


def count_verdicts(result: SweepResult, verdict: str) -> int:
    return sum(checkpoint.verdict == verdict for checkpoint in result.checkpoints)


def format_sweep_headline(result: SweepResult) -> str:
    for checkpoint in result.checkpoints:
        if checkpoint.standing == "recommended":
            return f"Recommended: {checkpoint.name}"
    if not (copying_count := count_verdicts(result, "copying")):
        return "No checkpoint is recommended"
    finding = f"{copying_count} of {len(result.checkpoints)} checkpoints copy training data"
    return f"No checkpoint is recommended: {finding}" if result.n_holdout else finding


def list_sweep_rows(result: SweepResult) -> list[Checkpoint]:
    return [result.base, *result.checkpoints] if result.base else result.checkpoints


def build_sweep_table(result: SweepResult) -> list[list[str]]:
    """Build the header and one row per item of `list_sweep_rows`, omitting columns without values."""
    rows = list_sweep_rows(result)
    columns: dict[str, tuple[str, list[Any]]] = {
        "Checkpoint": ("", [row.name for row in rows]),
        "Train loss": ("#.4g", [row.train_loss for row in rows]),
        "Test loss": ("#.4g", [row.test_loss for row in rows]),
        "KL": (".3f", [row.overlap_kl for row in rows]),
        "Samples": (",", [row.audit and row.audit.n_generated for row in rows]),
        "Excess": (".1%", [row.audit and row.audit.excess for row in rows]),
        "At most": (".1%", [row.excess_bound for row in rows]),
        "Copies": (".1%", [None if row.subject else row.near_copy_rate for row in rows]),
        "Close copies": (".1%", [row.copy_rate for row in rows]),
        "Bound": (".1%", [row.copy_bound for row in rows]),
        "Fidelity": (".3f", [row.fidelity for row in rows]),
        "Diversity": (".3f", [row.diversity for row in rows]),
        "Verdict": ("", [row.verdict if row.audit and not row.subject else None for row in rows]),
        "Status": ("", [None if row.standing == "not_confirmed" else row.standing for row in rows]),
    }
    formatted_columns = [
        [heading, *("" if value is None else format(value, format_spec) for value in values)]
        for heading, (format_spec, values) in columns.items()
        if any(value is not None for value in values)
    ]
    return [list(cells) for cells in zip(*formatted_columns, strict=True)]


def list_split_advice(result: SplitResult) -> list[str]:
    copy_count = result.fewest_provable_copies
    bound = (
        f"With {result.samples:,} samples, a sweep can bound the excess at about {result.smallest_excess:.0%} at best"
    )
    return [
        bound + (", which does not meet its default tolerance of 10%." if result.smallest_excess >= 0.1 else "."),
        f"The exact copy tests are significant from {copy_count} copied items."
        if copy_count
        else "The split is too small for the exact copy tests.",
        "Split before training. A split made afterward is void, because the model was trained on its holdout.",
    ]


def describe_generation(settings: dict[str, Any]) -> str:
    """Describe the sampler settings that a result records."""
    sampler = (
        settings.get("scheduler") or f"the {'stochastic' if settings.get('stochastic') else 'deterministic'} sampler"
    )
    clauses = [f"Sampling takes {settings.get('steps') or 'all'} steps of {sampler}"]
    clauses += [f"at guidance {settings['guidance']:g}"] * (settings["guidance"] > 1)
    if "width" in settings:
        clauses.append(f"at {settings['width']} x {settings['height']} pixels")
    names = {"lora_scale": "the LoRA scale", "negative_prompt": "the negative prompt", "frames": "the frame count"}
    clauses += [f"with {name} {settings[key]!r}" for key, name in names.items() if key in settings]
    return f"{', '.join(clauses)}."
