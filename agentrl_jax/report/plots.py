"""Plots as SVG, which serves both in the page and as a file."""

import html
import math
from collections.abc import Mapping, Sequence

import numpy as np

from agentrl_jax.report.comparison import Difference
from agentrl_jax.report.curves import Curve
from agentrl_jax.runs.drawing import printable

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#8c510a",
    "#222222",
    "#999933",
    "#e7298a",
    "#888888",
)
_WIDTH = 380
_HEIGHT = 240
_LEGEND_ROW = 16
_INTERVAL_ROW = 22
_GRID = 'stroke="#e4e4e4"'
_TITLE = 'font-weight="bold" font-size="13"'
_OVER_QUESTIONS = 'stroke="#9ecae9" stroke-width="8"'
_OVER_SEEDS = 'stroke="#222" stroke-width="1.6"'


class _Scale:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    def __init__(self, low: float, high: float, *, start: float, end: float):
        if high - low <= 1e-9 * abs(high):
            low -= (abs(low) or 1) / 2
            high += (abs(high) or 1) / 2
        self.start = start
        self.end = end
        self._low = low
        self._span = high - low
        power = 10 ** math.floor(math.log10(self._span / 5))
        step = next(n * power for n in (1, 2, 5, 10) if 6 * n * power >= self._span)
        self.ticks = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)

    def __call__(self, value: float | np.ndarray) -> np.ndarray:
        return self.start + (np.asarray(value) - self._low) / self._span * (self.end - self.start)


def colour(arm: int) -> str:
    return _COLOURS[arm % len(_COLOURS)]


def line_plot(
    title: str, label: str, curves: Mapping[int, Curve], legend: Sequence[str] = ()
) -> str:
    """A line and a band for each arm.

    Args:
      title: above the plot.
      label: of the horizontal axis.
      curves: by the number of their arm, which chooses the colour.
      legend: the names of all arms, if the plot is to show them.
    """
    furthest = max(curve.x.max() for curve in curves.values())
    lowest = min(curve.low.min() for curve in curves.values())
    highest = max(curve.high.max() for curve in curves.values())
    x = _Scale(0, furthest, start=52, end=_WIDTH - 20)
    y = _Scale(lowest, highest, start=_HEIGHT - 40, end=30)
    parts = [
        _text(x.start, 18, title, "start", _TITLE),
        _text((x.start + x.end) / 2, _HEIGHT - 6, label),
        *_x_ticks(x, top=y.end, bottom=y.start),
    ]
    for tick in y.ticks:
        parts.append(_line(x.start, y(tick), x.end, y(tick), _GRID))
        parts.append(_text(x.start - 5, y(tick) + 4, _short(tick), "end"))
    for arm, curve in curves.items():
        parts.append(_line_and_band(arm, curve, x, y))
    if not legend:
        return _svg(_WIDTH, _HEIGHT, title, parts)
    for row, arm in enumerate(curves):
        level = 36 + _LEGEND_ROW * row
        stroke = f'stroke="{colour(arm)}" stroke-width="3"'
        parts.append(_line(_WIDTH, level, _WIDTH + 14, level, stroke))
        parts.append(_text(_WIDTH + 20, level + 4, legend[arm], "start"))
    height = max(_HEIGHT, 40 + _LEGEND_ROW * len(curves))
    return _svg(_WIDTH + 20 + _width(legend), height, title, parts)


def interval_plot(title: str, differences: Mapping[str, Difference]) -> str:
    """One row per arm: its mean, a thin interval over seeds and a thick one over questions."""
    ends = [0.0]
    for gap in differences.values():
        widest = np.nanmax([0, gap.over_seeds, gap.over_questions])
        ends += [gap.mean - widest, gap.mean + widest]
    left = _width(list(differences)) + 10
    top = 30
    bottom = 36 + _INTERVAL_ROW * len(differences)
    x = _Scale(min(ends), max(ends), start=left, end=left + _WIDTH)
    parts = [
        _text(left, 18, title, "start", _TITLE),
        *_x_ticks(x, top=top, bottom=bottom),
        _line(x(0), top, x(0), bottom, 'stroke="#555"'),
    ]
    for row, (name, gap) in enumerate(differences.items()):
        level = 44 + _INTERVAL_ROW * row
        parts.append(_text(left - 8, level + 4, name, "end"))
        parts.append(_interval(x, level, gap.mean, gap.over_questions, _OVER_QUESTIONS))
        parts.append(_interval(x, level, gap.mean, gap.over_seeds, _OVER_SEEDS))
        parts.append(f'<circle cx="{x(gap.mean):.1f}" cy="{level}" r="3.5"/>')
    note = "95% intervals: thin over seeds, thick over questions"
    parts.append(_text(left + _WIDTH / 2, bottom + 34, note))
    return _svg(left + _WIDTH + 24, bottom + 44, title, parts)


def _line_and_band(arm: int, curve: Curve, x: _Scale, y: _Scale) -> str:
    def points(values: np.ndarray) -> list[str]:
        return [f"{a:.1f},{b:.1f}" for a, b in zip(x(curve.x), y(values), strict=True)]

    low = points(curve.low)
    high = points(curve.high)
    band = ""
    if low != high:
        outline = " ".join(low + high[::-1])
        band = f'<polygon points="{outline}" opacity=".14"/>'
    mean = points(curve.mean)
    # A single point is drawn twice and thick, which makes a dot.
    path = " ".join([mean[0], *mean])
    thickness = 1.6 if len(mean) > 1 else 6
    stroke = f'stroke="{colour(arm)}" stroke-width="{thickness}" stroke-linecap="round"'
    line = f'<polyline points="{path}" fill="none" {stroke}/>'
    return f'<g data-arm="{arm}" fill="{colour(arm)}">{band}{line}</g>'


def _interval(x: _Scale, level: float, mean: float, half_width: float, style: str) -> str:
    if math.isnan(half_width):
        return ""
    return _line(x(mean - half_width), level, x(mean + half_width), level, style)


def _x_ticks(x: _Scale, top: float, bottom: float) -> list[str]:
    lines = [_line(x(tick), top, x(tick), bottom, _GRID) for tick in x.ticks]
    return lines + [_text(x(tick), bottom + 16, _short(tick)) for tick in x.ticks]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value + 0:.4g}"  # Adding 0 turns −0 into 0.


def _width(names: Sequence[str]) -> int:
    return 7 * max(map(len, names)) + 8


def _line(x1: object, y1: object, x2: object, y2: object, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {style}/>'


def _text(x: object, y: object, text: str, anchor: str = "middle", style: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f"<text {place} {style}>{html.escape(printable(text))}</text>"


def _svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" role="img" '
        f'aria-label="{html.escape(printable(title))}">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>\n'
    )
