"""Colors and helpers for the Matplotlib figures."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SAMPLE_COLOR, REAL_COLOR, KL_COLOR, GRAY = "#c2571a", "#2a6f97", "#6a3d9a", "#566070"


def encode_figure(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def draw_vertical_line(panels: np.ndarray, x: float | None, color: str, legend_index: int, label: str) -> None:
    """Draw a line at `x` in all panels, labeled in the legend of `panels[legend_index]`. None draws nothing."""
    for axes in panels if x is not None else ():
        axes.axvline(x, color=color, linestyle="--", linewidth=1, label=label if axes is panels[legend_index] else None)


def label_panels(panels: np.ndarray, y_labels: Sequence[str], x_label: str) -> None:
    for axes, y_label in zip(panels, y_labels, strict=True):
        axes.set_ylabel(y_label)
        axes.legend(fontsize=8, frameon=False)
    panels[-1].set_xlabel(x_label)


def clip_initial_losses(axes: Axes, ignored_fraction: float) -> None:
    """Fit the y-axis without the first `ignored_fraction` of each curve, whose high losses would flatten the rest."""
    curves = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    low = min(curve.min() for curve in curves)
    high = max(curve[int(ignored_fraction * len(curve)) :].max() for curve in curves)
    if max(curve.max() for curve in curves) > high + (high - low) > high:
        axes.set_ylim(low - 0.1 * (high - low), high + 0.5 * (high - low))
