"""Line charts and bar charts, as inline SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from megarl.report.markup import element
from megarl.report.run import Column

MOST_POINTS = 300
_MOST_DOTS = 12  # a longer line has no dots on its points

# The plot's area within the image.
_VIEW_BOX = "0 0 340 160"
_LEFT = 48
_WIDTH = 278
_BOTTOM = 138
_HEIGHT = 130
_LABEL_Y = 154
_TALLEST_BAR = 118
_LABEL_WIDTH = 28


class Line(NamedTuple):
    css: str  # the class that colours it
    steps: Column
    values: Column


class Band(NamedTuple):
    """The shaded area between two curves."""

    css: str
    steps: Column
    lower: Column
    upper: Column


@dataclass(frozen=True)
class _Axes:
    """Turns steps and values into the image's coordinates."""

    first_step: float
    last_step: float
    levels: list[float]  # the values that have a grid line

    def x(self, step: float) -> float:
        return _LEFT + _WIDTH * ((step - self.first_step) / (self.last_step - self.first_step))

    def y(self, value: float) -> float:
        return _BOTTOM - _HEIGHT * ((value - self.levels[0]) / (self.levels[-1] - self.levels[0]))

    def points(self, steps: Column, values: Column) -> str:
        pairs = zip(steps, values, strict=True)
        return " ".join(f"{self.x(step):.1f},{self.y(value):.1f}" for step, value in pairs)

    def grid(self) -> Iterator[Element]:
        for level in self.levels:
            y = self.y(level)
            yield element("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y, y2=y)
            yield element("text", _label(level), x=_LEFT - 6, y=y + 4, text_anchor="end")
        for step in ticks(self.first_step, self.last_step, whole=True):
            if self.first_step <= step <= self.last_step:
                x = self.x(step)
                yield element("text", _label(step), x=x, y=_LABEL_Y, text_anchor="middle")


def line_chart(lines: Sequence[Line], bands: Sequence[Band] = ()) -> Element:
    """Curves over steps, drawn on top of the bands. The value axis includes 0."""
    lines = [Line(line.css, *_thin(line.steps, line.values)) for line in lines]
    bands = [_thin_band(band) for band in bands]
    axes = _fit_axes(lines, bands)
    svg = element("svg", *axes.grid(), viewBox=_VIEW_BOX, role="img")
    for band in bands:
        there_and_back = np.concatenate([band.steps, band.steps[::-1]])
        outline = axes.points(there_and_back, np.concatenate([band.lower, band.upper[::-1]]))
        svg.append(element("polygon", points=outline, css=band.css))
    for line in lines:
        svg.append(element("polyline", points=axes.points(line.steps, line.values), css=line.css))
        if len(line.steps) <= _MOST_DOTS:
            for step, value in zip(line.steps, line.values, strict=True):
                svg.append(element("circle", cx=axes.x(step), cy=axes.y(value), r=3, css=line.css))
    return svg


def bar_chart(counts: Mapping[int, int]) -> Element:
    """A bar for each number from 0, labelled with its share of the counts."""
    svg = element("svg", viewBox=_VIEW_BOX, role="img")
    bars = max(counts) + 1
    width = _WIDTH / bars
    label_every = math.ceil(_LABEL_WIDTH / width)
    for number in range(bars):
        x = _LEFT + number * width
        height = _TALLEST_BAR * counts[number] / max(counts.values())
        top = _BOTTOM - height
        svg.append(element("rect", x=x, y=top, width=width * 0.9, height=height, css="a"))
        if number % label_every == 0:
            share = f"{counts[number] / sum(counts.values()):.0%}"
            for text, y in ((str(number), float(_LABEL_Y)), (share, top - 5)):
                svg.append(element("text", text, x=x + width * 0.45, y=y, text_anchor="middle"))
    return svg


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers, from at most `low` to at least `high`. `whole` asks for integers."""
    intervals = 7 if whole else 4
    smallest = 1.0 if whole else 0.0
    rough_spacing = max((high - low) / intervals, abs(high) * 1e-3, smallest) or 0.25
    decade = 10.0 ** math.floor(math.log10(rough_spacing))
    spacing = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough_spacing)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return [spacing * index for index in range(first, last + 1)]


def _fit_axes(lines: Sequence[Line], bands: Sequence[Band]) -> _Axes:
    steps = np.concatenate([line.steps for line in lines] + [band.steps for band in bands])
    columns = [line.values for line in lines]
    for band in bands:
        columns += [band.lower, band.upper]
    values = np.concatenate([*columns, [0]])
    last_step = max(steps.max(), steps.min() + 1)
    return _Axes(steps.min(), last_step, ticks(values.min(), values.max()))


def _label(number: float) -> str:
    return f"{number / 1000:g}k" if 10_000 <= abs(number) < 1e7 else f"{number:.4g}"


def _thin(steps: Column, values: Column) -> tuple[Column, Column]:
    """The finite points of a curve. Where they are many, neighbours are averaged."""
    finite = np.isfinite(values)
    steps = steps[finite]
    values = values[finite]
    bin_size = max(math.ceil(len(steps) / MOST_POINTS), 1)
    starts = np.arange(0, len(steps), bin_size)
    sizes = np.diff([*starts, len(steps)])
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes


def _thin_band(band: Band) -> Band:
    steps, lower = _thin(band.steps, band.lower)
    _, upper = _thin(band.steps, band.upper)
    return Band(band.css, steps, lower, upper)
