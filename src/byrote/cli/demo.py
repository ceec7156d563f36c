"""`byrote demo`."""

__lazy_modules__ = ["byrote.api.demo"]

from pathlib import Path

import byrote
from byrote.api.demo import SWEEP_DIRECTORY_NAME
from byrote.cli import options as common
from byrote.cli.audit import print_audit_summary
from byrote.cli.sweep import print_sweep_summary
from byrote.cli.terminal import print_line, print_report_path, show_progress


def demo(
    out: common.Out = None,
    shareable: common.Shareable = False,
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Train a small model on digits, audit it and sweep the run. No download is required."""
    output_directory = common.choose_output_directory("demo", out)
    with show_progress() as progress:
        result = byrote.demo(output_directory, seed=seed, shareable=shareable, overwrite=overwrite, progress=progress)
    for checkpoint in result.checkpoints:
        losses = f"train loss {checkpoint.train_loss:.3f}, holdout loss {checkpoint.test_loss:.3f}"
        print_line(f"The {checkpoint.name} checkpoint (step {checkpoint.step:,}; {losses})", "bold")
        print_audit_summary(checkpoint.audit)
        print_line()
    print_report_path(output_directory, " (of the two audits)")
    if result.sweep:
        print_line()
        print_sweep_summary(result.sweep)
        print_report_path(Path(output_directory, SWEEP_DIRECTORY_NAME))
