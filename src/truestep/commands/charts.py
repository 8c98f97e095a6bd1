"""Line charts as SVG, of a size that does not grow with the number of points."""

import math
import sys
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LANE = 560, 62, 540, 10, 220, 10
_MOST_POINTS = 480
DASHES = ("none", "6 3", "2 2", "8 2 2 2")
SYMBOLS = {"validation": "m0 -3l3 3l-3 3l-3 -3z", "save": "m-3 -3h6v6h-6z"}


class Line(NamedTuple):
    run: int
    steps: Sequence[float]
    values: Sequence[float]
    dash: int = 0
    held_until: float | None = None
    """With this, each value holds until the next, and the last until this step."""


def chart(lines: Sequence[Line], marks: dict[int, dict[str, list[float]]], last_step: float) -> str:
    """The lines over a shared axis of steps, and under it a lane of marks for each run."""
    thinned = [_thinned(line) for line in lines]
    extremes = [value for points in thinned for _, _, *pair in points for value in pair] or [0.0]
    low, high = min(extremes), max(extremes)
    first = min(0, *(line.steps[0] for line in lines))
    last = max(first + 1, last_step, *(line.steps[-1] for line in lines))
    logarithmic = low > 0 and high > 100 * low and lines[0].held_until is None
    if math.isclose(low, high, abs_tol=1e-300):
        margin = abs(low) / 10 if abs(low) > 1e-290 else 1
        low, high = max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)
    x, y = (
        _scale(first, last, _LEFT, _RIGHT),
        _scale(low, high, _BOTTOM - 6, _TOP, math.log10 if logarithmic else float),
    )
    levels = [10.0**p for p in _ticks(math.log10(low), math.log10(high), 1)] if logarithmic else _ticks(low, high)
    parts = [f'<text class="y" x="{_RIGHT}" y="{_TOP + 8}">log scale</text>'] * logarithmic
    digits = next((n for n in range(4, 17) if len({f"{level:.{n}g}" for level in levels}) == len(levels)), 17)
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{y(level)}">{level:.{digits}g}</text>')
    parts.append(f'<path class="axis" d="M{_LEFT} {_BOTTOM}H{_RIGHT}"/>')
    parts += [f'<text x="{x(step)}" y="{_BOTTOM + 15}">{step:,.0f}</text>' for step in _ticks(first, last, 1)]
    parts.append(f'<text class="y" x="{_LEFT - 22}" y="{_BOTTOM + 11}">step</text>')
    for line, points in zip(lines, thinned, strict=True):
        parts.append(f'<g class="run{line.run}">{_drawn(line, points, x, y)}</g>')
    for lane, (run, kinds) in enumerate(marks.items()):
        parts.append(f'<g class="run{run}">')
        for row, (kind, symbol) in enumerate(SYMBOLS.items()):
            height = _BOTTOM + 26 + _LANE * (2 * lane + row)
            outline = "".join(f"M{at} {height}{symbol}" for at in sorted({round(x(s)) for s in kinds.get(kind, ())}))
            parts.append(f'<path class="{kind}" d="{outline}"><title>{kind}</title></path>')
        for step in kinds.get("resume", ()):
            title = f"<title>resumed at step {step:,.0f}</title>"
            parts.append(f'<path class="resume" d="M{x(step)} {_TOP}V{_BOTTOM}">{title}</path>')
        parts.append("</g>")
    return f'<svg viewBox="0 0 {WIDTH} {_BOTTOM + 22 + 2 * _LANE * len(marks)}">{"".join(parts)}</svg>'


def _drawn(line: Line, points: list[tuple[float, ...]], x: Callable[..., float], y: Callable[..., float]) -> str:
    parts = []
    if len(line.steps) > _MOST_POINTS and points:
        edge = [(step, low) for step, _, low, _ in points] + [(step, high) for step, _, _, high in reversed(points)]
        parts.append(f'<polygon points="{" ".join(f"{x(step)},{y(value)}" for step, value in edge)}"/>')
    joint, end = ("L{} {}", "") if line.held_until is None else ("H{}V{}", f"H{x(line.held_until)}")
    if path := "".join((joint if i else "M{} {}").format(x(p[0]), y(p[1])) for i, p in enumerate(points)):
        parts.append(f'<path class="line" stroke-dasharray="{DASHES[line.dash % len(DASHES)]}" d="{path}{end}"/>')
    for step, value, *_ in points if len(line.steps) <= 60 else ():
        parts.append(
            f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"><title>{value:.6g} at {step:,.0f}</title></circle>'
        )
    broken = {round(x(step)) for step, value in zip(line.steps, line.values, strict=True) if not math.isfinite(value)}
    parts += [f'<path class="line" d="M{at - 3} {_TOP - 8}l6 6m0 -6l-6 6"/>' for at in sorted(broken)]
    return "".join(parts)


def _thinned(line: Line) -> list[tuple[float, ...]]:
    """For each stretch of finite values: its middle step, its mean, its least and its greatest. No spike is lost."""
    finite = list(map(math.isfinite, line.values))
    steps, values = list(compress(line.steps, finite)), list(compress(line.values, finite))
    size = math.ceil(len(steps) / _MOST_POINTS) or 1
    stretches = ((steps[at : at + size], values[at : at + size]) for at in range(0, len(steps), size))
    return [((at[0] + at[-1]) / 2, sum(v / len(at) for v in part), min(part), max(part)) for at, part in stretches]


def _scale(
    low: float, high: float, start: int, end: int, warp: Callable[[float], float] = float
) -> Callable[..., float]:
    span = warp(high) / 2 - warp(low) / 2  # Halves, because the values of a diverged run may be near overflow.
    return lambda value: round(start + (warp(value) / 2 - warp(low) / 2) / (span or 1) * (end - start), 1)


def _ticks(low: float, high: float, least: float = 1e-300) -> list[float]:
    """Up to seven round numbers in the range, at least `least` apart."""
    rough = max(high / 6 - low / 6, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
