"""Plots as SVG, which serves both in the page and as a file."""

import html
import math
from collections.abc import Mapping, Sequence

import numpy as np

from agentrl_jax.report.comparison import Difference
from agentrl_jax.report.curves import Curve
from agentrl_jax.runs.drawing import printable

_COLOURS = "0072b2 d55e00 009e73 cc79a7 e69f00 56b4e9 6a3d9a 8c510a 222222 999933 e7298a 888888"
_WIDTH, _HEIGHT, _LINE = 380, 240, 16
_GRID = 'stroke="#e4e4e4"'


def colour(arm: int) -> str:
    return "#" + (colours := _COLOURS.split())[arm % len(colours)]


def line_plot(
    title: str, label: str, curves: Mapping[int, Curve], legend: Sequence[str] = ()
) -> str:
    """A line and a band for each arm, by its number. `legend` has the names of all arms."""
    every = curves.values()
    x = _Scale(0, max(curve.x.max() for curve in every), 52, _WIDTH - 20)
    y = _Scale(min(c.low.min() for c in every), max(c.high.max() for c in every), _HEIGHT - 40, 30)
    parts = [_text(52, 18, title, "start", 'font-weight="bold" font-size="13"')]
    parts += [_text((x.start + x.end) / 2, _HEIGHT - 6, label), *_x_ticks(x, y.end, y.start)]
    for tick in y.ticks:
        parts += [_line(x.start, y(tick), x.end, y(tick), _GRID)]
        parts += [_text(x.start - 5, y(tick) + 4, _short(tick), "end")]
    for arm, curve in curves.items():
        mean, low, high = (
            [f"{a:.1f},{b:.1f}" for a, b in zip(x(curve.x), y(own), strict=True)]
            for own in curve[1:]
        )
        parts.append(f'<g data-arm="{arm}" fill="{colour(arm)}">')
        if low != high:
            parts.append(f'<polygon points="{" ".join(low + high[::-1])}" opacity=".14"/>')
        stroke = f'stroke="{colour(arm)}" stroke-width="{1.6 if len(mean) > 1 else 6}"'
        points = " ".join([mean[0], *mean])
        parts.append(
            f'<polyline points="{points}" fill="none" {stroke} stroke-linecap="round"/></g>'
        )
    if not legend:
        return _svg(_WIDTH, _HEIGHT, title, parts)
    for row, arm in enumerate(curves):
        at = 36 + _LINE * row
        parts += [_line(_WIDTH, at, _WIDTH + 14, at, f'stroke="{colour(arm)}" stroke-width="3"')]
        parts += [_text(_WIDTH + 20, at + 4, legend[arm], "start")]
    height = max(_HEIGHT, 40 + _LINE * len(curves))
    return _svg(_WIDTH + 20 + _width(legend), height, title, parts)


def interval_plot(title: str, differences: Mapping[str, Difference]) -> str:
    """One row per arm: its mean, a thin interval over seeds and a thick one over questions."""
    reach = [(d.mean, np.nanmax([0, d.over_seeds, d.over_questions])) for d in differences.values()]
    ends = [0, *(mean + sign * width for mean, width in reach for sign in (-1, 1))]
    left, bottom = _width(list(differences)) + 10, 36 + 22 * len(differences)
    x = _Scale(min(ends), max(ends), left, left + _WIDTH)
    parts = [_text(left, 18, title, "start", 'font-weight="bold" font-size="13"')]
    parts += [*_x_ticks(x, 30, bottom), _line(x(0), 30, x(0), bottom, 'stroke="#555"')]
    for row, (name, own) in enumerate(differences.items()):
        at = 44 + 22 * row
        parts.append(_text(left - 8, at + 4, name, "end"))
        for width, style in (
            (own.over_questions, 'stroke="#9ecae9" stroke-width="8"'),
            (own.over_seeds, 'stroke="#222" stroke-width="1.6"'),
        ):
            if not math.isnan(width):
                parts.append(_line(x(own.mean - width), at, x(own.mean + width), at, style))
        parts.append(f'<circle cx="{x(own.mean):.1f}" cy="{at}" r="3.5"/>')
    note = "95% intervals: thin over seeds, thick over questions"
    parts.append(_text(left + _WIDTH / 2, bottom + 34, note))
    return _svg(left + _WIDTH + 24, bottom + 44, title, parts)


class _Scale:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    def __init__(self, low: float, high: float, start: float, end: float):
        if high - low <= 1e-9 * abs(high):
            low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(n * power for n in (1, 2, 5, 10) if 6 * n * power >= high - low)
        self.ticks = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
        self.start, self.end, self._low, self._span = start, end, low, high - low

    def __call__(self, value: float | np.ndarray) -> np.ndarray:
        return self.start + (np.asarray(value) - self._low) / self._span * (self.end - self.start)


def _x_ticks(x: _Scale, top: float, bottom: float) -> list[str]:
    lines = [_line(x(tick), top, x(tick), bottom, _GRID) for tick in x.ticks]
    return lines + [_text(x(tick), bottom + 16, _short(tick)) for tick in x.ticks]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value + 0:.4g}"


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
