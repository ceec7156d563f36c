"""Figure 1 of "Early-stopping Too Late?", plotted from a sweep result."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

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
from byrote.tasks.sweep.results import Checkpoint, SweepResult

_RECOMMENDED_COLOR = "#1b7240"


def plot_sweep(result: SweepResult) -> str:
    """Plot one panel per available metric. Return a data URI, or an empty string if there is no metric."""
    if all(checkpoint.subject for checkpoint in result.checkpoints):
        return _plot_trade_off(result)
    panel_specs: list[tuple[str, str, Callable[[Axes, SweepResult], None]]] = [
        ("Denoising loss", "train_loss", _draw_losses),
        ("Overlap KL", "overlap_kl", _draw_overlap_kl),
        ("Excess", "excess_bound", _draw_excess),
        ("Copies", "near_copy_rate", _draw_copies),
    ]
    draw_by_label = {
        name: draw
        for name, key, draw in panel_specs
        if any(checkpoint[key] is not None for checkpoint in result.checkpoints)
    }
    if not draw_by_label:
        return ""
    # Fixed margins: a Monitor plots this at every check, and a layout engine would render the figure twice.
    height = 0.6 + 2.1 * len(draw_by_label)
    margins = {"left": 0.14, "right": 0.98, "bottom": 0.55 / height, "top": 1 - 0.15 / height, "hspace": 0.1}
    figure = Figure((7.2, height))
    panels = figure.subplots(len(draw_by_label), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
    steps = [checkpoint.step for checkpoint in result.checkpoints]
    if (first_step := min(filter(None, steps), default=1)) * 20 < steps[-1]:
        panels[0].set_xscale("symlog", linthresh=first_step, linscale=0.3)
    for axes, draw in zip(panels, draw_by_label.values(), strict=True):
        draw(axes, result)
    end_step = result.test_loss_min_step
    start_steps = [step for step in (result.bias_onset_step, result.overlap_kl_min_step) if step is not None]
    if end_step is not None and start_steps and min(start_steps) < end_step:
        for axes in panels:
            label = "biased generalization" if axes is panels[0] else None
            axes.axvspan(min(start_steps), end_step, color=SAMPLE_COLOR, alpha=0.1, linewidth=0, label=label)
    draw_vertical_line(panels, end_step, REAL_COLOR, 0, "lowest test loss")
    draw_vertical_line(panels, result.recommended_step, _RECOMMENDED_COLOR, -1, "recommended")
    label_panels(panels, list(draw_by_label), "step")
    return encode_figure(figure)


def _plot_trade_off(result: SweepResult) -> str:
    """Plot fidelity against the copy rate, with a bar to each rate's bound. Without fidelities, plot the steps."""
    figure = Figure((7.2, 4), layout="constrained")
    axes, has_fidelity = figure.subplots(), any(checkpoint.fidelity for checkpoint in result.checkpoints)
    rows = [row for row in (result.base, *result.checkpoints) if row and (row.fidelity or not has_fidelity)]
    points = [(row.copy_rate or 0, row.fidelity or row.step) for row in rows]
    axes.plot(*zip(*points, strict=True), color=GRAY, linewidth=0.6)
    for row, (rate, height) in zip(rows, points, strict=True):
        if row is result.base:
            label, color = "base", REAL_COLOR
        else:
            label = f"{row.step:,}" + f", {row.standing}" * (row.standing != "qualifies")
            color = _RECOMMENDED_COLOR if row.standing in ("recommended", "qualifies") else SAMPLE_COLOR
        axes.plot([rate, row.copy_bound or rate], [height] * 2, "-o", color=color, markevery=[0])
        axes.annotate(label, (rate, height), xytext=(4, 5), textcoords="offset points", color=color, fontsize=9)
    axes.axvline(result.settings["tolerance"], color=GRAY, linestyle=":", label="tolerance")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.margins(0.08)
    label_panels(np.array([axes]), ["Subject fidelity" if has_fidelity else "step"], "close copies")
    return encode_figure(figure)


def _draw_metric(
    axes: Axes, result: SweepResult, get_value: Callable[[Checkpoint], float | None], label: str, color: str
) -> None:
    values = np.array([get_value(checkpoint) for checkpoint in result.checkpoints], float)
    if not np.isnan(values).all():
        axes.plot(
            [checkpoint.step for checkpoint in result.checkpoints],
            values,
            ".-",
            color=color,
            label=label,
            linewidth=1.2,
        )


def _draw_intervals(axes: Axes, intervals: Sequence[Sequence[float | None]]) -> None:
    """Draw (step, low, high) intervals in a single `vlines` call, because each call costs milliseconds."""
    steps, lows, highs = np.array(intervals, float).reshape(-1, 3).T
    axes.vlines(steps, lows, highs, color=SAMPLE_COLOR, alpha=0.5)


def _draw_losses(axes: Axes, result: SweepResult) -> None:
    _draw_metric(axes, result, lambda checkpoint: checkpoint.train_loss, "train", SAMPLE_COLOR)
    _draw_metric(axes, result, lambda checkpoint: checkpoint.test_loss, "test", REAL_COLOR)
    clip_initial_losses(axes, 0.25)


def _draw_overlap_kl(axes: Axes, result: SweepResult) -> None:
    _draw_metric(axes, result, lambda checkpoint: checkpoint.overlap_kl, "samples vs. holdout", KL_COLOR)
    _draw_metric(axes, result, lambda checkpoint: checkpoint.overlap_kl_floor, "sampling floor", GRAY)
    axes.set_yscale("symlog", linthresh=0.01)


def _draw_excess(axes: Axes, result: SweepResult) -> None:
    _draw_metric(
        axes,
        result,
        lambda checkpoint: checkpoint.audit.excess if checkpoint.audit else None,
        "samples attributable to training items",
        SAMPLE_COLOR,
    )
    intervals = (
        (checkpoint.step, checkpoint.audit.excess or 0, checkpoint.excess_bound)
        for checkpoint in result.checkpoints
        if checkpoint.audit
    )
    _draw_intervals(axes, [interval for interval in intervals if None not in interval])
    axes.axhline(result.settings["tolerance"], color=GRAY, linestyle=":", label="tolerance")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _draw_copies(axes: Axes, result: SweepResult) -> None:
    _draw_metric(axes, result, lambda checkpoint: checkpoint.near_copy_rate, "fraction of samples", SAMPLE_COLOR)
    _draw_intervals(
        axes,
        [
            (checkpoint.step, *checkpoint.near_copy_interval)
            for checkpoint in result.checkpoints
            if checkpoint.near_copy_interval
        ],
    )
    if result.base and result.base.near_copy_rate is not None:
        axes.axhline(result.base.near_copy_rate, color=REAL_COLOR, linestyle=":", label="the base model")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
