"""Figures 1, 2 and 3 of "Early-stopping Too Late?", plotted from a lab result."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from byrote.lab.results import LabPoint, LabResult
from byrote.report.plots import (
    GRAY,
    KL_COLOR,
    REAL_COLOR,
    SAMPLE_COLOR,
    clip_initial_losses,
    draw_vertical_line,
    encode_figure,
    label_panels,
)
from byrote.tasks.audit.results import POSITIVE_VERDICTS

_HISTOGRAM_COUNT = 8


def plot_lab(result: LabResult) -> dict[str, str]:
    plotters = {"curves": _plot_curves, "differences": _plot_differences, "histograms": _plot_histograms}
    if result.runs[0].points[0].u_turn:
        plotters["diagnostics"] = _plot_diagnostics
    return {name: encode_figure(plot(result)) for name, plot in plotters.items()}


def _draw_run_means(
    axes: Axes,
    result: LabResult,
    get_value: Callable[[LabPoint], object],
    label: str,
    color: str,
    standard_error: bool = False,
) -> None:
    """Draw the mean over runs, with standard deviations as error bars, or standard errors if `standard_error`."""
    values = np.array([[get_value(point) for point in run.points] for run in result.runs], float)
    errors = values.std(axis=0, ddof=min(len(values) - 1, 1)) / (np.sqrt(len(values)) if standard_error else 1)
    x = [point.at for point in result.runs[0].points]
    axes.errorbar(x, values.mean(axis=0), errors, color=color, label=label, marker=".", linewidth=1.2)


def _plot_curves(result: LabResult) -> Figure:
    """Plot Figure 1: the losses, the overlap KL and the audit."""
    figure = Figure((7.2, 8), layout="constrained")
    at_100, over_time, divergence, audit = panels = figure.subplots(4, sharex=True, height_ratios=(3, 3, 3, 2))
    _draw_run_means(at_100, result, lambda point: point.train_loss.at_100, "train", SAMPLE_COLOR)
    _draw_run_means(at_100, result, lambda point: point.test_loss.at_100, "test", REAL_COLOR)
    _draw_run_means(over_time, result, lambda point: point.train_loss.over_time, "train", SAMPLE_COLOR)
    _draw_run_means(over_time, result, lambda point: point.test_loss.over_time, "test", REAL_COLOR)
    if floors := [(run.floor_loss.at_100, run.floor_loss.over_time) for run in result.runs if run.floor_loss]:
        for axes, floor in zip((at_100, over_time), np.mean(floors, axis=0), strict=True):
            axes.axhline(floor, color=GRAY, linestyle=":", label="belief propagation")
    for axes in (at_100, over_time) if result.axis == "step" else ():
        clip_initial_losses(axes, 0.4)
    _draw_run_means(
        divergence,
        result,
        lambda point: point.overlap_kl,
        "generated vs. unbiased samples",
        KL_COLOR,
        standard_error=True,
    )
    _draw_run_means(
        divergence, result, lambda point: point.overlap_kl_floor, "sampling floor", GRAY, standard_error=True
    )
    if sampler_kls := [run.sampler_kl for run in result.runs if run.sampler_kl is not None]:
        divergence.axhline(
            float(np.mean(sampler_kls)), color=GRAY, linestyle=":", label="belief propagation, same sampler"
        )
    divergence.set_yscale("log")
    _draw_run_means(audit, result, lambda point: point.train_share, "train share", SAMPLE_COLOR)
    positive_rates = np.mean(
        [[point.verdict in POSITIVE_VERDICTS for point in run.points] for run in result.runs], axis=0
    )
    x = [point.at for point in result.runs[0].points]
    audit.plot(x, positive_rates, color=GRAY, label="runs with a positive verdict", marker=".", linewidth=1.2)
    _annotate_panels(result, panels, ("Loss at t = 100", "Loss over all t", "Overlap KL", "Audit"), (3, 2, 0))
    return figure


def _plot_diagnostics(result: LabResult) -> Figure:
    """Plot the follow-up paper's U-turn recovery and, given at least two runs, its sample-split KL."""
    y_labels = ["U-turn recovery"] + ["Sample-split KL"] * (len(result.runs) > 1)
    figure = Figure((7.2, 0.4 + 2.1 * len(y_labels)), layout="constrained")
    panels = figure.subplots(len(y_labels), sharex=True, squeeze=False)[:, 0]
    _draw_run_means(
        panels[0], result, lambda point: point.u_turn and point.u_turn.train, "from train", SAMPLE_COLOR, True
    )
    _draw_run_means(
        panels[0], result, lambda point: point.u_turn and point.u_turn.holdout, "from holdout", REAL_COLOR, True
    )
    for axes in panels[1:]:
        _draw_run_means(axes, result, lambda point: point.split_kl, "between runs", KL_COLOR, standard_error=True)
    _annotate_panels(result, panels, y_labels, (-1, -1, -1))
    return figure


def _annotate_panels(
    result: LabResult, panels: np.ndarray, y_labels: Sequence[str], legend_indices: Sequence[int]
) -> None:
    """Mark the onset and the two minima. `legend_indices` selects the panel whose legend lists each of the three."""
    draw_vertical_line(panels, result.bias_onset_at, GRAY, legend_indices[0], "memorization onset")
    draw_vertical_line(panels, result.overlap_kl_min_at, KL_COLOR, legend_indices[1], "lowest KL")
    draw_vertical_line(panels, result.test_loss_min_at, REAL_COLOR, legend_indices[2], "lowest test loss")
    label_panels(panels, y_labels, result.axis)
    if result.axis == "step":
        panels[0].set_xscale("log")


def _plot_differences(result: LabResult) -> Figure:
    """Plot Figure 2 for the first run. Error bars are standard deviations over generations."""
    figure = Figure((7.2, 2.8), layout="constrained")
    run = result.runs[0]
    overlaps = np.linspace(0, 1, len(run.fair_overlaps))
    unbiased = np.array(run.fair_overlaps)
    minima = {"Lowest KL": run.overlap_kl_min_at, "Lowest test loss": run.test_loss_min_at}
    for axes, (title, position) in zip(figure.subplots(1, 2, sharey=True), minima.items(), strict=True):
        for point in (point for point in run.points if point.at == position):
            axes.errorbar(overlaps, point.overlaps - unbiased, point.overlap_deviations, color=SAMPLE_COLOR, marker=".")
            axes.set_title(f"{title} ({result.axis} {position:,g})", fontsize=10)
        axes.axhline(0, color=GRAY, linewidth=0.8)
        axes.axvline(overlaps @ unbiased, color=REAL_COLOR, linestyle=":")
        axes.set_xlabel("Overlap with the nearest training sequence")
    figure.supylabel("Generated minus unbiased", fontsize=10)
    return figure


def _plot_histograms(result: LabResult) -> Figure:
    """Plot Figure 3 for the first run."""
    figure = Figure((7.2, 3.6), layout="constrained")
    run = result.runs[0]
    overlaps = np.linspace(0, 1, len(run.fair_overlaps))
    indices = np.linspace(0, len(run.points) - 1, _HISTOGRAM_COUNT).round().astype(int)
    for axes, index in zip(
        figure.subplots(2, _HISTOGRAM_COUNT // 2, sharex=True, sharey=True).flat, indices, strict=True
    ):
        point = run.points[index]
        axes.fill_between(overlaps, run.fair_overlaps, step="mid", color=REAL_COLOR, alpha=0.25, linewidth=0)
        axes.errorbar(overlaps, point.overlaps, point.overlap_deviations, color=SAMPLE_COLOR, linewidth=1.2)
        axes.set_title(f"{result.axis} {point.at:,g}", fontsize=9)
    figure.supxlabel("Overlap with the nearest training sequence", fontsize=10)
    figure.supylabel("Fraction of samples", fontsize=10)
    return figure
