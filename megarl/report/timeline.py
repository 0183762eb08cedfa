"""The timeline chart: the trainer's phases, and below them how many samples were where."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from megarl.report.charts import ticks
from megarl.report.markup import element
from megarl.report.run import Column, StepRecord
from megarl.report.step import HANDOVER, TRAINING

_LEFT = 150
_WIDTH = 900
_TRAINER_BOTTOM = 60
_LANE_SPACING = 55
_LANE_HEIGHT = 45
_PHASE_CSS = {
    "gen": "engines wait",
    "reward": "reward wait",
    "testing": "validation",
    **dict.fromkeys(TRAINING, "training"),
    **dict.fromkeys(HANDOVER, "handover"),
}


class _Lane(NamedTuple):
    position: int  # below the trainer's row, and also in an interval of `StepRecord.flow`
    name: str  # also its class
    caption: str

    @property
    def bottom(self) -> int:
        return _TRAINER_BOTTOM + _LANE_SPACING * self.position


_ENGINES = _Lane(1, "engines", "samples running")
_REWARD = _Lane(2, "reward", "samples unscored")
_READY = _Lane(3, "ready", "groups for the trainer")


def timeline_chart(records: Sequence[StepRecord], seconds: Sequence[float]) -> Element:
    """Draws steps end to end. `seconds` has the length of each."""
    total = sum(seconds)
    scale = _WIDTH / total
    edges = _LEFT + scale * np.cumsum([0, *seconds])  # where each step starts, and the last ends
    lanes = [_ENGINES, _REWARD]
    if _peak(records, _READY):
        lanes.append(_READY)
    bottom = lanes[-1].bottom

    svg = element("svg", viewBox=f"0 0 1060 {bottom + 25}", role="img", css="wide")
    svg.append(element("text", "trainer", x=0, y=44, css="lane"))
    for lane in lanes:
        svg.extend(_draw_lane(lane, records, edges, scale))
    for record, left in zip(records, edges, strict=False):
        svg.append(element("line", x1=left, x2=left, y1=4, y2=bottom))
        svg.append(element("text", f"step {record.step}", x=left + 4, y=15))
        svg.extend(_draw_phases(record, left, scale))
    for tick in ticks(0, total):
        if tick <= total:
            x = _LEFT + tick * scale
            svg.append(element("text", f"{tick:g} s", x=x, y=bottom + 18, text_anchor="middle"))
    return svg


def _peak(records: Sequence[StepRecord], lane: _Lane) -> float:
    counts = [interval[lane.position] for record in records for interval in record.flow]
    return max(counts, default=0)


def _draw_lane(
    lane: _Lane, records: Sequence[StepRecord], edges: Column, scale: float
) -> Iterator[Element]:
    peak = _peak(records, lane)
    corners = []
    for record, x in zip(records, edges, strict=False):
        for interval in record.flow:
            y = lane.bottom - _LANE_HEIGHT * interval[lane.position] / (peak or 1)
            corners.append(f"{x:.1f},{y:.1f}")
            x += interval[0] * scale
            corners.append(f"{x:.1f},{y:.1f}")
    outline = f"{_LEFT},{lane.bottom} {' '.join(corners)} {edges[-1]:.1f},{lane.bottom}"
    yield element("line", x1=_LEFT, x2=edges[-1], y1=lane.bottom, y2=lane.bottom)
    yield element("polygon", points=outline, css=lane.name)
    yield element("text", f"{lane.name}, up to {peak:,.0f}", x=0, y=lane.bottom - 22, css="lane")
    yield element("text", lane.caption, x=0, y=lane.bottom - 7)


def _draw_phases(record: StepRecord, left: float, scale: float) -> Iterator[Element]:
    for phase, start, end in record.spans:
        yield element(
            "rect",
            element("title", f"{phase}: {end - start:.3g} s"),
            y=24,
            height=32,
            css=_PHASE_CSS.get(phase, "other"),
            x=left + start * scale,
            width=max(end - start, 0) * scale,
        )
