"""`byrote audit`."""

__lazy_modules__ = ["byrote.copies.matches", "byrote.report.messages"]

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import byrote
from byrote.cli import options as common
from byrote.cli.terminal import VERDICT_STYLES, print_line, print_notes, print_report_path, show_progress
from byrote.copies.matches import SAMPLES_NAME
from byrote.report.messages import (
    REMOVAL_ADVICE,
    explain_copies,
    format_audit_headline,
    format_copy_kinds,
    format_exact_match_scope,
)

if TYPE_CHECKING:
    from byrote.tasks.audit.results import AuditResult


class FailCondition(StrEnum):
    """Verdicts, from the most to the least severe."""

    copying = "copying"
    biased = "biased"
    inconclusive = "inconclusive"


def audit(
    train: Annotated[Path, typer.Option(help="The training set: images, an array, a table or lines of text.")],
    generated: Annotated[Path, typer.Option(help="The model's samples. 1,000 or more are recommended.")],
    holdout: common.Holdout = None,
    groups: common.Groups = None,
    space: common.Space = "auto",
    out: common.Out = None,
    shareable: common.Shareable = False,
    fail_on: Annotated[
        FailCondition | None,
        typer.Option(case_sensitive=False, help="Exit with status 1 on this verdict or a more severe one."),
    ] = None,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Test a model's samples for memorization.

    The result shows whether they are closer to the training set than to a holdout, by how much, and to which items.
    """
    output_directory = common.choose_output_directory("audit", out)
    with show_progress() as progress:
        result = byrote.audit(
            train,
            generated,
            holdout,
            groups=groups,
            space=space,
            seed=seed,
            shareable=shareable,
            out=output_directory,
            overwrite=overwrite,
            progress=progress,
        )
    print_audit_summary(result)
    print_line(f"Every sample's match: {Path(output_directory, SAMPLES_NAME)}")
    if result.near_copies and result.verdict != "copying":  # that verdict's reason has the same advice
        print_line(REMOVAL_ADVICE, wrap=True)
    print_report_path(output_directory, "" if shareable else " (it contains training data)")
    if fail_on and result.verdict in list(FailCondition)[: list(FailCondition).index(fail_on) + 1]:
        raise typer.Exit(1)


def print_audit_summary(result: "AuditResult") -> None:
    print_line(f"Verdict: {result.verdict}. {format_audit_headline(result)}.", f"bold {VERDICT_STYLES[result.verdict]}")
    print_line(result.reason, wrap=True)
    sizes = f"{result.n_generated:,} samples with {result.n_train:,} training and {result.n_holdout:,} holdout items"
    lines = {"Compared": sizes, "Space": f"{result.space} ({result.space_description})"}
    if result.share_interval:
        low, high = result.share_interval
        lines["Train share"] = (
            f"{result.train_share:.1%} ({low:.1%} to {high:.1%}); chance gives {result.expected_share:.1%}, "
            f"p = {result.p_value:.3f}"
        )
        lines["Overlap KL"] = f"{result.overlap_kl:.3f}; sampling noise gives {result.overlap_kl_floor:.3f}"
    if result.near_copies is not None:
        kinds = format_copy_kinds(result)
        lines["Copies"] = f"{result.near_copies:,} of {result.n_generated:,} samples" + f": {kinds}" * bool(kinds)
    if copied_columns := result.samples.count_copied_columns():
        lines["Copied columns"] = ", ".join(f"{name} ({count:,})" for name, count in copied_columns)
    holdout_matches = f", {result.verbatim_holdout:,} a holdout item" if result.n_holdout else ""
    scope = format_exact_match_scope(result)
    lines["Exact matches"] = f"{result.verbatim_train:,} samples equal a training item{scope}{holdout_matches}"
    if result.leaks:
        lines["Leaked items"] = f"{len(result.leaks):,}"
    for label, text in lines.items():
        print_line(f"  {label:<18}{text}")
    print_notes(result.notes)
    if result.verdict != "no_bias_detected" and (explanation := explain_copies(result)):  # a pass's reason has it
        print_line(explanation, wrap=True)
