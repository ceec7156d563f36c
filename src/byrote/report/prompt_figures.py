"""Figures of scan and track results."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from byrote.report.plots import GRAY, REAL_COLOR, SAMPLE_COLOR, encode_figure
from byrote.tasks.scan.results import ScanResult
from byrote.tasks.track.results import Band, TrackedPrompt, TrackResult


def plot_scan(result: ScanResult) -> str:
    figure = Figure((7.2, 2.8), layout="constrained")
    histogram, *roc_panels = figure.subplots(1, 2, width_ratios=[3, 2]) if result.accuracy else [figure.subplots()]
    scanned, benign = np.array([row.score for row in result.prompts]), np.array(result.calibration.scores)
    edges = np.histogram_bin_edges(np.concatenate([scanned, benign]), 50).tolist()
    for scores, color, label in ((benign, REAL_COLOR, "benign"), (scanned, SAMPLE_COLOR, "scanned")):
        histogram.hist(
            scores, edges, weights=np.full(len(scores), 1 / len(scores)), color=color, alpha=0.5, label=label
        )
    histogram.axvline(result.threshold, color=GRAY, linestyle="--", linewidth=1, label="threshold")
    histogram.set(xlabel="score", ylabel="fraction of prompts")
    histogram.legend(fontsize=8, frameon=False)
    if result.accuracy:
        roc_panels[0].plot(*zip(*result.accuracy.roc, strict=True), color=SAMPLE_COLOR)
        roc_panels[0].set_xscale("symlog", linthresh=0.01)
        roc_panels[0].set(xlabel="false-positive rate", ylabel="true-positive rate", xlim=(0, 1), ylim=(0, 1.02))
    return encode_figure(figure)


def make_curve_panels() -> tuple[Figure, Axes, Axes]:
    """Make a figure with a curvature and a magnitude panel, in which t decreases from left to right."""
    figure = Figure((7.2, 2.5), layout="constrained")
    curvature, magnitude = figure.subplots(1, 2, sharex=True)
    curvature.axhline(0, color=GRAY, linewidth=0.6)
    curvature.set(xlabel="t", ylabel="curvature κΔ", xinverted=True)
    magnitude.set(xlabel="t", ylabel="magnitude ‖Δ‖")
    return figure, curvature, magnitude


def draw_band(axes: Axes, steps: list[int], band: Band, color: str, label: str) -> None:
    axes.fill_between(steps, band.low, band.high, color=color, alpha=0.2, linewidth=0)
    axes.plot(steps, band.median, color=color, linewidth=1.2, label=label)


def plot_track(result: TrackResult, track: TrackedPrompt) -> str:
    figure, curvature, magnitude = make_curve_panels()
    draw_band(curvature, result.steps, result.benign.curvature, REAL_COLOR, "benign")
    draw_band(magnitude, result.steps, result.benign.magnitude, REAL_COLOR, "benign")
    curvature.errorbar(result.steps, track.curvature, track.curvature_error, fmt=".-", color=SAMPLE_COLOR)
    magnitude.plot(result.steps, track.magnitude, ".-", color=SAMPLE_COLOR, label="this prompt")
    magnitude.legend(fontsize=8, frameon=False)
    return encode_figure(figure)
