"""Charts as inline SVG. Everything is built as elements, so text can never become markup."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from megarl.monitor.console import printable
from megarl.report.run import Column, Line
from megarl.report.step import HANDOVER, TRAINING

MOST_POINTS = 300
_COLOURS = {"gen": "engines", "reward": "reward", "testing": "validation"}
_COLOURS |= dict.fromkeys(TRAINING, "training") | dict.fromkeys(HANDOVER, "handover")


def el(tag: str, *children: Element | str, **attributes: object) -> Element:
    """A keyword's underscores are hyphens, and `kind` is the class."""
    names = {key: "class" if key == "kind" else key.replace("_", "-") for key in attributes}
    values = {k: f"{x:.1f}" if isinstance(x, float) else str(x) for k, x in attributes.items()}
    element = Element(tag, {names[key]: value for key, value in values.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    rough = max((high - low) / (7 if whole else 4), abs(high) * 1e-3, float(whole)) or 0.25
    unit = 10.0 ** math.floor(math.log10(rough))
    size = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
    first = math.floor(low / size)
    return [size * n for n in range(first, max(math.ceil(high / size), first + 1) + 1)]


def _label(x: float) -> str:
    return f"{x / 1000:g}k" if 10_000 <= abs(x) < 1e7 else f"{x:.4g}"


def _thinned(steps: Column, values: Column) -> tuple[Column, Column]:
    """The finite values, as means of neighbours where they are many."""
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    starts = np.arange(0, len(steps), -(-len(steps) // MOST_POINTS) or 1)
    sizes = np.diff([*starts, len(steps)])
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes


def curves(
    series: Sequence[tuple[str, Column, Column]],
    bands: Sequence[tuple[str, Column, Column, Column]] = (),
) -> Element:
    """A series is its colour, steps and values. A band has its lower and upper values."""
    lines = [(kind, *_thinned(*xy)) for kind, *xy in series]
    areas = [(kind, *_thinned(x, low), _thinned(x, high)[1]) for kind, x, low, high in bands]
    xs = np.concatenate([shape[1] for shape in (*lines, *areas)])
    ys = np.concatenate([y for shape in (*lines, *areas) for y in shape[2:]] + [[0]])
    first, last, levels = xs.min(), max(xs.max(), xs.min() + 1), ticks(ys.min(), ys.max())

    def place(x: Column, y: Column) -> list[tuple[float, float]]:
        across, up = (x - first) / (last - first), (y - levels[0]) / (levels[-1] - levels[0])
        return list(zip((48 + 278 * across).tolist(), (138 - 130 * up).tolist(), strict=True))

    def points(x: Column, y: Column) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in place(x, y))

    svg = el("svg", viewBox="0 0 340 160", role="img")
    for level, (_, y) in zip(levels, place(np.zeros(len(levels)), np.array(levels)), strict=True):
        svg.append(el("line", x1=48, x2=326, y1=y, y2=y))
        svg.append(el("text", _label(level), x=42, y=y + 4, text_anchor="end"))
    marks = np.array([step for step in ticks(first, last, whole=True) if first <= step <= last])
    for mark, (x, _) in zip(marks, place(marks, marks), strict=True):
        svg.append(el("text", _label(mark), x=x, y=154, text_anchor="middle"))
    for kind, steps, low, high in areas:
        outline = points(np.r_[steps, steps[::-1]], np.r_[low, high[::-1]])
        svg.append(el("polygon", points=outline, kind=kind))
    for kind, steps, values in lines:
        svg.append(el("polyline", points=points(steps, values), kind=kind))
        dots = place(steps, values) if len(steps) <= 12 else []
        svg.extend(el("circle", cx=x, cy=y, r=3, kind=kind) for x, y in dots)
    return svg


def shares(counts: Mapping[int, int]) -> Element:
    """A bar for each number from 0, with its share of the counts."""
    svg, width = el("svg", viewBox="0 0 340 160", role="img"), 278 / (max(counts) + 1)
    for n in range(max(counts) + 1):
        x, height = 48 + n * width, 118 * counts[n] / max(counts.values())
        svg.append(el("rect", x=x, y=138 - height, width=width * 0.9, height=height, kind="a"))
        labels = {154.0: str(n), 133 - height: f"{counts[n] / sum(counts.values()):.0%}"}
        for y, text in labels.items() if n % math.ceil(28 / width) == 0 else ():
            svg.append(el("text", text, x=x + width * 0.45, y=y, text_anchor="middle"))
    return svg


def timeline(lines: Sequence[Line], seconds: Sequence[float]) -> Element:
    """Steps end to end: the trainer's phases, and below them how many samples were where."""
    left, scale = 150, 900 / sum(seconds)
    starts = left + scale * np.cumsum([0, *seconds])
    lanes = [("engines", "samples running"), ("reward", "samples unscored")]
    if any(level[3] for line in lines for level in line.flow):
        lanes.append(("ready", "groups for the trainer"))
    bottom = 60 + 55 * len(lanes)
    svg = el("svg", viewBox=f"0 0 1060 {bottom + 25}", role="img", kind="wide")
    svg.append(el("text", "trainer", x=0, y=44, kind="lane"))
    for lane, (kind, what) in enumerate(lanes, 1):
        floor, outline = 60 + 55 * lane, []
        top = max((level[lane] for line in lines for level in line.flow), default=0)
        for line, x in zip(lines, starts, strict=False):
            for level in line.flow:
                y = floor - 45 * level[lane] / (top or 1)
                outline += [f"{x:.1f},{y:.1f}", f"{(x := x + level[0] * scale):.1f},{y:.1f}"]
        shape = f"{left},{floor} {' '.join(outline)} {starts[-1]:.1f},{floor}"
        svg.append(el("line", x1=left, x2=starts[-1], y1=floor, y2=floor))
        svg.append(el("polygon", points=shape, kind=kind))
        svg.append(el("text", f"{kind}, up to {top:,.0f}", x=0, y=floor - 22, kind="lane"))
        svg.append(el("text", what, x=0, y=floor - 7))
    for line, x in zip(lines, starts, strict=False):
        svg.append(el("line", x1=x, x2=x, y1=4, y2=bottom))
        svg.append(el("text", f"step {line.step}", x=x + 4, y=15))
        for name, start, end in line.spans:
            kind = _COLOURS.get(name, "other") + " wait" * (name in ("gen", "reward"))
            box = {"x": x + start * scale, "width": max(end - start, 0) * scale}
            tip = el("title", f"{name}: {end - start:.3g} s")
            svg.append(el("rect", tip, y=24, height=32, kind=kind, **box))
    for mark in (mark for mark in ticks(0, sum(seconds)) if mark <= sum(seconds)):
        x = left + mark * scale
        svg.append(el("text", f"{mark:g} s", x=x, y=bottom + 18, text_anchor="middle"))
    return svg
