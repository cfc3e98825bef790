"""Line charts as inline SVG. The page's style sheet colours them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from arctune.report.escaping import html_text

_WIDTH, _HEIGHT = 460, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 440, 12, 216

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """Runs from its first tick to its last."""

    ticks: Sequence[float]
    label: Callable[[float], str]
    logarithmic: bool = False

    def position(self, value: float, start: float, end: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(value)
        return round(start + (end - start) * (value - low) / (high - low), 1)


def linear_axis(
    low: float, high: float, label: Callable[[float], str], least_step: float = 0.0
) -> Axis:
    """Cover the range with about five round ticks."""
    rough = max((high - low) / 5, least_step) or 1.0
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * n for n in (1, 2, 5, 10, 20) if power * n >= rough)
    last = math.ceil(round(high / step, 6))
    first = min(math.floor(round(low / step, 6)), last - 1)
    return Axis([round(n * step, 12) for n in range(first, last + 1)], label)


def line_chart(
    title: str,
    x_title: str,
    x: Axis,
    y: Axis,
    series: Sequence[tuple[str, Sequence[Point]]],
    mark: tuple[str, Point] | None = None,
) -> str:
    """Draw up to two named lines, the first on top, and ring one point."""

    def place(point: Point) -> Point:
        return x.position(point[0], _LEFT, _RIGHT), y.position(point[1], _BOTTOM, _TOP)

    def text(left: float, top: float, anchor: str, words: str) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{html_text(words)}</text>'

    parts = []
    for tick in y.ticks:
        top = y.position(tick, _BOTTOM, _TOP)
        parts.append(f'<path class="grid" d="M{_LEFT} {top}H{_RIGHT}"/>')
        parts.append(text(_LEFT - 8, top + 4, "end", y.label(tick)))
    for tick in x.ticks:
        left = x.position(tick, _LEFT, _RIGHT)
        parts.append(f'<path class="grid" d="M{left} {_BOTTOM}v5"/>')
        parts.append(text(left, _BOTTOM + 19, "middle", x.label(tick)))
    parts.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", x_title))
    for index, (_, points) in reversed(list(enumerate(series))):
        # The first point is given twice, so that a line of one point shows as a dot.
        path = " ".join("{},{}".format(*place(point)) for point in [*points[:1], *points])
        parts.append(f'<polyline class="line series{index}" points="{path}"/>')
    keys = [(f"series{i}", name) for i, (name, _) in enumerate(series) if len(series) > 1]
    if mark is not None:
        parts.append('<circle class="mark" cx="{}" cy="{}" r="5"/>'.format(*place(mark[1])))
        keys.append(("mark", mark[0]))
    legend = "".join(f'<span class="key {kind}">{html_text(name)}</span>' for kind, name in keys)
    return (
        f"<figure><figcaption><b>{html_text(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html_text(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )
