"""Line charts as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[int, float]

_WIDTH, _HEIGHT = 560, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 10, 34
_MAX_COLUMNS = 600


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: list[Point]
    css_class: str = ""


@dataclass(frozen=True)
class Mark:
    step: int
    kind: str
    """A CSS class."""
    label: str
    colour: str


def chart(
    lines: Sequence[Line], marks: Sequence[Mark], last_step: int, *, from_zero: bool = False, labels: Sequence[str] = ()
) -> str:
    """Draw a chart. The scale is logarithmic if the values span two decades, so that a spike does not hide the rest.

    `labels` name the steps 1, 2 and so on. Each point then gets a dot.
    """
    values = [value for line in lines for _, value in line.points]
    if not values:
        return '<p class="empty">Nothing logged.</p>'
    is_log = not from_zero and max(values) > 100 * min(values) > 0
    scaled = math.log10 if is_log else float
    low, high = 0.0 if from_zero else scaled(min(values)), scaled(max(values))
    margin = (high - low) * 0.04 or abs(high) * 0.1 or 1.0
    low, high = low if from_zero else low - margin, high + margin

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * step / max(last_step, 1), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * (value - low) / (high - low), 1)

    parts = []
    for value in _ticks(low, high, min_gap=float(is_log)):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        label = _format_number(10**value if is_log else value)
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{label}</text>')
    steps = [(step, _format_number(step)) for step in _ticks(0, max(last_step, 1), min_gap=1)]
    for step, label in enumerate(labels, start=1) if labels else steps:
        parts.append(f'<text x="{x(step)}" y="{_HEIGHT - 8}" text-anchor="middle">{escape(label)}</text>')
    for mark in marks:
        start, end = (_HEIGHT - _BOTTOM, _HEIGHT - _BOTTOM + 8) if mark.kind == "save" else (_TOP, _HEIGHT - _BOTTOM)
        path = f'class="{mark.kind}" stroke="{mark.colour}" d="M{x(mark.step)} {start}V{end}"'
        parts.append(f"<path {path}><title>{escape(mark.label)}</title></path>")
    for line in (line for line in lines if line.points):
        coordinates = [f"{x(step)},{y(scaled(value))}" for step, value in _downsample(line.points)]
        path = f'class="line {line.css_class}" stroke="{line.colour}" d="M{coordinates[0]}L{" ".join(coordinates)}"'
        parts.append(f"<path {path}><title>{escape(line.label)}</title></path>")
        for point in coordinates if labels or len(coordinates) == 1 else []:
            parts.append(f'<path class="dot" stroke="{line.colour}" d="M{point}h0"/>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _downsample(points: list[Point]) -> list[Point]:
    """Keep the lowest and the highest point of each column, so that no spike is lost."""
    size = len(points) // _MAX_COLUMNS + 1
    columns = (points[first : first + size] for first in range(0, len(points), size))
    return [point for part in columns for point in sorted({pick(part, key=lambda p: p[1]) for pick in (min, max)})]


def _ticks(low: float, high: float, min_gap: float) -> list[float]:
    decade = 10 ** math.floor(math.log10((high - low) / 6))
    gap = max(next(decade * times for times in (1, 2, 5, 10) if (high - low) / (decade * times) <= 6), min_gap)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _format_number(number: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1e3 * size:
            return f"{number / size:.4g}{letter}"
    return f"{number:.4g}"
