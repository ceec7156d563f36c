"""Coordinates for the page's SVG charts."""

import math
from dataclasses import dataclass
from itertools import pairwise

from byrote.tasks.audit.results import AuditResult, Histogram

LEFT, RIGHT, TOP, BOTTOM = 48, 700, 12, 190  # edges of the plotting area, in a view box of 720 x 240


@dataclass(frozen=True)
class Axis:
    """A linear map from values in [low, high] to SVG coordinates in [start, end]."""

    low: float
    high: float
    start: float = LEFT
    end: float = RIGHT

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        """Up to seven round tick values."""
        span = self.high - self.low
        step = next(
            step for factor in (1, 2, 5, 10) if span / (step := factor * 10 ** math.floor(math.log10(span / 6))) <= 6
        )
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class HistogramChart:
    x: Axis
    y: Axis
    outlines: list[str]  # `points` attributes of two polygons: real items, then samples


def build_histogram_chart(histogram: Histogram) -> HistogramChart:
    fractions = [[count / max(sum(counts), 1) for count in counts] for counts in (histogram.real, histogram.generated)]
    x = Axis(histogram.edges[0], histogram.edges[-1])
    y = Axis(0, 1.05 * max(map(max, fractions)), BOTTOM, TOP)

    def format_outline(heights: list[float]) -> str:
        bars = zip(pairwise(histogram.edges), heights, strict=True)
        tops = (f"{x(left)},{y(height)} {x(right)},{y(height)}" for (left, right), height in bars)
        return f"{LEFT},{BOTTOM} {' '.join(tops)} {RIGHT},{BOTTOM}"

    return HistogramChart(x, y, [format_outline(heights) for heights in fractions])


def build_share_axis(result: AuditResult) -> Axis:
    """Build an axis from just below the expected share, or the interval's lower end if that is less, up to 1."""
    lowest = min(result.expected_share or 0, (result.share_interval or (0, 1))[0])
    return Axis(max(math.floor(10 * lowest - 0.5) / 10, 0), 1)
