"""From values to the coordinates of inline SVG. A plotting library takes a second to import."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Point = tuple[float, float]
Whisker = tuple[float, float, float]
"""An x, with the low and the high end of its interval."""

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 444, 10, 208
"""The plot's edges within the template's view box."""
_BAR_WIDTH = 120
_MOST_POINTS = 400  # About one for each unit of the plot's width.
_MOST_DECADES = 6


@dataclass(frozen=True)
class Axis:
    """Its range holds the data and the values in `reach`. A `share` is written in percent."""

    label: str
    kind: Literal["plain", "share", "whole", "log"] = "plain"
    reach: Sequence[float] = ()


@dataclass(frozen=True)
class Series:
    """`style` is a class of the style sheet. A series with no `name` stays out of the legend."""

    name: str
    style: str
    points: Sequence[Point]
    mark: Literal["line", "dots", "both", "area"] = "line"
    whiskers: Sequence[Whisker] = ()


@dataclass(frozen=True)
class Trace:
    """A series as the data of SVG paths."""

    series: Series
    line: str
    dots: str
    whiskers: str


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float
    end: float
    log: bool
    marks: Sequence[tuple[float, str]]

    def __call__(self, value: float) -> float:
        return self._place(math.log10(max(value, 1e-300)) if self.log else value)

    def _place(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self._place(value), text) for value, text in self.marks]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    axes: tuple[Axis, Axis]
    x: Scale
    y: Scale
    traces: Sequence[Trace]


def chart(title: str, caption: str, x: Axis, y: Axis, series: Sequence[Series]) -> Chart | None:
    """None if there is nothing to draw but guides."""
    series = [each for each in series if each.points]
    if all(each.style == "guide" for each in series):
        return None
    across = scale(x, [p[0] for each in series for p in each.points], _LEFT, _RIGHT)
    heights = [p[1] for each in series for p in each.points]
    heights += [end for each in series for _, *ends in each.whiskers for end in ends]
    up = scale(y, heights, _BOTTOM, _TOP)
    return Chart(title, caption, (x, y), across, up, [_trace(each, across, up) for each in series])


def _trace(series: Series, x: Scale, y: Scale) -> Trace:
    points = series.points
    if series.mark == "line":
        points = points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]
    places = [f"{x(a):g} {y(b):g}" for a, b in points]
    dotted = series.mark in ("dots", "both") or len(places) == 1
    return Trace(
        series,
        line="" if series.mark == "dots" else "M" + "L".join(places),
        dots="".join(f"M{place}h0" for place in places) if dotted else "",
        whiskers="".join(f"M{x(at):g} {y(low):g}V{y(high):g}" for at, low, high in series.whiskers),
    )


def scale(axis: Axis, values: Sequence[float], start: float, end: float) -> Scale:
    """A range that ends on round numbers and has about five of them as ticks."""
    values = [value for value in (*values, *axis.reach) if math.isfinite(value)] or [0.0]
    if axis.kind == "log":
        logs = [math.log10(value) for value in values if value > 0] or [0.0]
        first, last = math.floor(min(logs) + 1e-9), math.floor(max(logs)) + 1
        decades = range(last, first - 1, -math.ceil((last - first) / _MOST_DECADES))
        marks = [(float(k), f"{10.0**k:g}" if abs(k) < 4 else f"1e{k}") for k in decades]
        return Scale(first, last, start, end, True, marks)
    low, high = min(values), max(values)
    if high - low <= 1e-5 * abs(high) + 1e-12:
        margin = max(abs(high) / 20, 1 if axis.kind == "whole" else 0.001)
        low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(k * power for k in (1, 2, 5, 10) if k * power * 6 >= (high - low) * (1 - 1e-9))
    step = max(step, 1) if axis.kind == "whole" else step
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    marks = [(k * step, _tick(k * step, step, axis)) for k in range(first, last + 1)]
    return Scale(first * step, last * step, start, end, False, marks)


def _tick(value: float, step: float, axis: Axis) -> str:
    """All of an axis's ticks have the same unit and the same decimals."""
    units = ((1e8, 1e9, "G"), (1e5, 1e6, "M"), (2e3, 1e3, "k"), (0, 1, ""))
    size, suffix = next((size, suffix) for least, size, suffix in units if step >= least)
    size, suffix = (0.01, "%") if axis.kind == "share" else (size, suffix)
    if not 1e-5 < step < 1e12:
        return f"{value:.7g}"
    return f"{value / size:.{max(0, -math.floor(math.log10(step / size) + 1e-9))}f}{suffix}"


@dataclass(frozen=True)
class Bar:
    """An estimate with its interval against zero, small enough for a table's cell."""

    zero: float
    low: float
    middle: float
    high: float
    style: str


def bars(intervals: Sequence[tuple[float, float, float]], styles: Sequence[str]) -> list[Bar]:
    """Each (low, middle, high) on one scale."""
    ends = [0.0, *(end for interval in intervals for end in interval)]
    margin = 0 if max(ends) > min(ends) else 1
    place = Scale(min(ends) - margin, max(ends) + margin, 5, _BAR_WIDTH - 5, False, ())
    return [
        Bar(place(0), place(low), place(middle), place(high), style)
        for (low, middle, high), style in zip(intervals, styles, strict=True)
    ]
