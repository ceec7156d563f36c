"""The figures of "Tracking Memorization Geometry", plotted from a lab result."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from byrote.lab.results import GeometryResult, MitigationComparison
from byrote.report.plots import GRAY, REAL_COLOR, SAMPLE_COLOR, encode_figure
from byrote.report.prompt_figures import draw_band, make_curve_panels

_MIN_PLOTTED_ERROR = 1e-4


def plot_geometry(result: GeometryResult) -> dict[str, str]:
    mitigation_figure = {"mitigation": _plot_mitigation(result.mitigation)} if result.mitigation else {}
    return {"curves": _plot_curves(result), "errors": _plot_errors(result)} | mitigation_figure


def _plot_curves(result: GeometryResult) -> str:
    figure, curvature, magnitude = make_curve_panels()
    for bands, color, label in ((result.benign, REAL_COLOR, "benign"), (result.memorized, SAMPLE_COLOR, "memorized")):
        draw_band(curvature, result.steps, bands.curvature, color, label)
        draw_band(magnitude, result.steps, bands.magnitude, color, label)
    magnitude.legend(fontsize=8, frameon=False)
    return encode_figure(figure)


def _plot_errors(result: GeometryResult) -> str:
    figure = Figure((7.2, 3.2), layout="constrained")
    by_level, by_cost = figure.subplots(1, 2, sharey=True)

    def draw_errors(axes: Axes, x: list[float], aucs: list[float], label: str | None) -> None:
        axes.plot(x, [max(1 - auc, _MIN_PLOTTED_ERROR) for auc in aucs], ".-", linewidth=1.2, label=label)

    for name, points in result.auc_by_cost.items():
        draw_errors(by_level, result.levels, result.auc_by_level[name], name)
        draw_errors(by_cost, [cost for cost, _ in points], [auc for _, auc in points], None)
    by_level.set(xlabel="t / T", ylabel="1 - AUC", yscale="log", xinverted=True)
    by_cost.set_xscale("log", base=2)
    by_cost.xaxis.set_major_formatter("{x:g}")
    by_cost.set_xlabel("forward passes per prompt")
    figure.legend(fontsize=8, frameon=False, loc="outside upper center", ncols=6)
    return encode_figure(figure)


def _plot_mitigation(comparison: MitigationComparison) -> str:
    figure = Figure((7.2, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, metric in zip(panels, ("fidelity", "lifelike"), strict=True):
        is_first_panel = axes is panels[0]
        for index, (name, points) in enumerate(comparison.curves.items()):
            x = [getattr(outcome, metric) for outcome in points]
            label = name if is_first_panel else None
            axes.plot(
                x, [outcome.copy_rate for outcome in points], ".-" if index < 6 else ".--", linewidth=1.1, label=label
            )
        axes.plot(
            getattr(comparison.default, metric),
            comparison.default.copy_rate,
            "k*",
            label="the default" if is_first_panel else None,
        )
        axes.axvline(
            getattr(comparison.benign, metric),
            color=GRAY,
            linestyle=":",
            label="benign prompts" if is_first_panel else None,
        )
        axes.set_xlabel("precision" if metric == "lifelike" else metric)
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    panels[0].set_yscale("symlog", linthresh=0.02, linscale=0.5)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, 0))
    panels[0].set(ylabel="copy rate", ylim=(-0.003, 1.3), yticks=[0, 0.02, 0.1, 0.3, 1])
    figure.legend(fontsize=8, frameon=False, loc="outside upper center", ncols=5)
    return encode_figure(figure)
