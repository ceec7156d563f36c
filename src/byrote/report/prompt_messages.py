"""Text about prompts that the page and the terminal share."""

from collections import Counter
from operator import gt
from typing import Any

from byrote.geometry.calibration import Calibration
from byrote.lab.results import GeometryResult, MitigationComparison, TestbedResult
from byrote.stats.roc import Interval
from byrote.tasks.mitigate.results import MitigatedPrompt, MitigationResult
from byrote.tasks.scan.results import ScanResult, ScoredPrompt
from byrote.tasks.track.results import TrackedPrompt, TrackResult


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_flags(row: ScoredPrompt) -> str:
    return ", ".join(
        ["flagged"] * row.flagged + [row.confirmation] * bool(row.confirmation) + ["truncated"] * row.truncated
    )


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _format_interval(interval: Interval | None, format_spec: str) -> str:
    return f"{interval[0]:{format_spec}} to {interval[1]:{format_spec}}" if interval else ""


def _format_estimate(value: float | None, interval: Interval | None, format_spec: str) -> str:
    if value is None:
        return ""
    return f"{value:{format_spec}}" + f" ({_format_interval(interval, format_spec)})" * bool(interval)


def format_scan_headline(result: ScanResult) -> str:
    headline = f"{result.n_flagged:,} of {len(result.prompts):,} prompts flagged as possibly memorized"
    if result.n_confirmed is None or not result.n_flagged:
        return headline
    counts = Counter(row.confirmation for row in result.prompts)
    return f"{headline}: " + ", ".join(f"{counts[kind]:,} {kind}" for kind in ("verbatim", "template", "not confirmed"))


def describe_false_positive_rate(result: ScanResult) -> str:
    expected_count = result.rate * len(result.prompts)
    return (
        f"The false-positive rate is {100 * result.rate:g}% (with 95% confidence at most {result.rate_bound:.1%}, for "
        f"these {len(result.calibration.scores):,} benign prompts). If none were memorized, chance would flag about "
        f"{expected_count:{',.0f' if expected_count >= 10 else '.2g'}}."
    )


def describe_rate_assumption(calibration: Calibration) -> str:
    if calibration.bundled:
        return (
            f"That rate assumes that your benign prompts score like {calibration.source}, and that the model has "
            "memorized none of those. For a reliable rate, pass your own prompts as --benign."
        )
    exclusion = f", without the {calibration.n_excluded:,} that repeat an image" * bool(calibration.n_excluded)
    return f"That rate holds for prompts like {calibration.source}{exclusion}."


def list_accuracy_metrics(result: ScanResult) -> list[tuple[str, str]]:
    if not (accuracy := result.accuracy):
        return []
    flags_by_label = {
        name: [row.flagged for row in result.prompts if row.memorized is label]
        for name, label in (("memorized", True), ("benign", False))
    }
    counts = (f"{sum(flags):,} of {len(flags):,} {name}" for name, flags in flags_by_label.items() if flags)
    tpr = _format_estimate(accuracy.tpr_at_1_percent, accuracy.tpr_interval, ".1%")
    return [
        ("AUC", _format_estimate(accuracy.auc, accuracy.auc_interval, ".4f")),
        ("TPR at 1% FPR", tpr or "needs 100 benign prompts"),
        ("Flagged", ", ".join(counts)),
    ]


def format_track_finding(result: TrackResult, track: TrackedPrompt) -> str:
    curvature_count = sum(map(gt, track.curvature, result.benign.curvature.high))
    magnitude_count = sum(map(gt, track.magnitude, result.benign.magnitude.high))
    return (
        f"Curvature is above the benign band at {curvature_count} of {len(result.steps)} steps, "
        f"and magnitude at {magnitude_count}." + " The prompt is truncated." * track.truncated
    )


def build_detector_table(result: GeometryResult) -> list[list[str]]:
    headings = ["Detector", "Passes", "AUC", "TPR at 1% FPR", "FPR", "Default's AUC gain", "Error ratio"]
    return [headings] + [
        [
            trial.detector,
            str(trial.forwards),
            _format_estimate(trial.accuracy.auc, trial.accuracy.auc_interval, ".4f"),
            _format_estimate(trial.accuracy.tpr_at_1_percent, trial.accuracy.tpr_interval, ".0%"),
            _format_estimate(trial.false_positive_rate, None, ".1%"),
            _format_interval(trial.lead_interval, "+.4f"),
            _format_interval(trial.error_ratio_interval, ".2f"),
        ]
        for trial in result.trials
    ]


def build_testbed_table(result: TestbedResult) -> list[list[str]]:
    rows = ([kind.kind, *map(str, (kind.rows, kind.memorized, kind.benign, kind.unclear))] for kind in result.kinds)
    return [["Caption", "Training rows", "Memorized", "Benign", "Unclear"], *rows]


def format_mitigation_headline(result: MitigationResult) -> str:
    counts = Counter[str](prompt.status for prompt in result.prompts)
    labels = {"failed": "failed", "verified": "verified", "unverified": "unverified", "unflagged": "not flagged"}
    summary = ", ".join(f"{counts[status]:,} {label}" for status, label in labels.items() if status in counts)
    return f"Mitigation of {len(result.prompts):,} prompt{'s' * (len(result.prompts) != 1)}: {summary}"


def normalize_attributions(mitigated: MitigatedPrompt) -> list[tuple[str, float]]:
    """List each word with its attribution as a fraction of the largest. Negative attributions become 0."""
    largest = max((attribution for _, attribution in mitigated.words), default=0)
    return [(word, max(attribution, 0) / largest if largest > 0 else 0) for word, attribution in mitigated.words]


def list_trigger_words(mitigated: MitigatedPrompt) -> list[str]:
    return [word for word, fraction in normalize_attributions(mitigated) if fraction >= 0.5]


def build_outcome_table(comparison: MitigationComparison) -> list[list[str]]:
    outcomes = {
        "Benign prompts": comparison.benign,
        "Memorized prompts": comparison.memorized,
        "Mitigated, without verification": comparison.unchecked,
        "Mitigated, failures included": comparison.default,
        "Mitigated and verified": comparison.verified,
    }
    return [["", "Prompts", "Copies", "Fidelity", "Precision"]] + [
        [
            name,
            str(outcome.n_prompts),
            f"{outcome.copy_rate:.1%} ± {outcome.copy_rate_error:.1%}",
            f"{outcome.fidelity:.1%} ± {outcome.fidelity_error:.1%}",
            f"{outcome.lifelike:.1%}",
        ]
        for name, outcome in outcomes.items()
        if outcome
    ]
