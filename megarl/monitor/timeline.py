"""What the trainer, the engines and the rewards did within a step, for `megarl report`."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from megarl.monitor.flow import Flow

# The most that a step's line holds.
MAX_SPANS = 32
MAX_LEVELS = 40
# Engines count as full with half of a step's samples, or with this many on each replica.
FULL_REPLICA = 128
_ENGINE_PHASES = ("gen", "reward", "testing")  # colocated engines run only in these


@dataclass
class _Span:
    """A phase of the trainer, in seconds since the step began."""

    phase: str
    start: float
    end: float


class _Counts(NamedTuple):
    """What waits at each stage, as in `Flow`."""

    running: float
    unscored: float
    ready: float


@dataclass
class _Level:
    """A stretch of time over which the counts stayed the same, or their means over it."""

    seconds: float
    counts: _Counts


class Timeline:
    """Records a step's phases, and the flow of its samples over time.

    The main thread enters phases. Any thread may report a flow.
    """

    def __init__(self, colocated: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._colocated = colocated
        self._clock = clock
        self._lock = threading.Lock()
        self._flow = Flow(0, 0, 0, 0, 0.0, 0, 0)
        self._phase = ""
        self._tokens_reported = 0
        self.begin()

    def begin(self) -> None:
        """Starts a new step."""
        with self._lock:
            self._now = self._clock()
            self._step_start = self._now
            self._spans: list[_Span] = []
            self._levels: list[_Level] = []
            self._seconds_by_running = defaultdict[int, float](float)  # by the count of samples
            self._queued_seconds = defaultdict[str, float](float)  # with no free reward worker
            self._reward_seconds = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Records a phase. One inside another counts as the outer."""
        with self._lock:
            self._advance()
            outer = self._phase
            self._phase = outer or name
            start = self._now
        yield
        with self._lock:
            self._advance()
            self._phase = outer
            if not outer:
                self._add_span(_Span(name, start - self._step_start, self._now - self._step_start))

    def flow(self, flow: Flow) -> None:
        """Records the counts that hold from now on."""
        with self._lock:
            self._advance()
            if self._phase != "testing":
                self._reward_seconds += flow.reward_seconds - self._flow.reward_seconds
            self._flow = flow

    def end(self, samples: int) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics of a step that trained on so many samples, and the detail for its line."""
        with self._lock:
            self._advance()
            _merge_levels(self._levels, MAX_LEVELS)
            spans = [[span.phase, round(span.start, 4), round(span.end, 4)] for span in self._spans]
            flow = []
            for level in self._levels:
                counts = [round(count, 1) for count in level.counts]
                flow.append([round(level.seconds, 4), *counts])
            metrics = self._metrics(samples) if samples and self._seconds_by_running else {}
            return metrics, {"spans": spans, "flow": flow}

    def _metrics(self, samples: int) -> dict[str, float]:
        flow = self._flow
        busy_seconds = sum(self._seconds_by_running.values())
        full_load = max(min(samples / 2, FULL_REPLICA * flow.replicas), 1)
        full_seconds = sum(
            seconds * min(running / full_load, 1)
            for running, seconds in self._seconds_by_running.items()
        )
        new_tokens = flow.tokens - self._tokens_reported
        self._tokens_reported = flow.tokens
        metrics = {
            "perf/generated_tokens": new_tokens,
            "perf/engine_busy_s": busy_seconds,
            "perf/engine_tail_s": busy_seconds - full_seconds,
            "perf/reward_work_s": self._reward_seconds,
            "perf/reward_queued_s": sum(self._queued_seconds.values()),
            "perf/reward_queued_wait_s": self._queued_seconds["reward"],
            "perf/reward_workers": flow.reward_workers,
        }
        if busy_seconds:
            metrics["perf/engine_occupancy"] = full_seconds / busy_seconds
        return metrics

    def _advance(self) -> None:
        """Accounts for the time since the last call, in which nothing changed."""
        now = self._clock()
        seconds = now - self._now
        self._now = now

        flow = self._flow
        engines_run = not self._colocated or self._phase in _ENGINE_PHASES
        running = flow.running if engines_run else 0
        if self._phase != "testing" and flow.replicas:
            is_queued = flow.unscored > flow.reward_workers
            self._seconds_by_running[running] += seconds if running else 0.0
            self._queued_seconds[self._phase] += seconds if is_queued else 0.0

        counts = _Counts(running, flow.unscored, flow.ready)
        if self._levels and self._levels[-1].counts == counts:
            self._levels[-1].seconds += seconds
        elif seconds > 0:
            self._levels.append(_Level(seconds, counts))
            _merge_levels(self._levels, 2 * MAX_LEVELS)

    def _add_span(self, span: _Span) -> None:
        spans = self._spans
        if spans and spans[-1].phase == span.phase:
            spans[-1].end = span.end
        else:
            spans.append(span)
        if len(spans) > MAX_SPANS:  # the one before the shortest takes its time
            durations = [span.end - span.start for span in spans]
            shortest = min(range(1, len(spans)), key=durations.__getitem__)
            spans[shortest - 1].end = spans[shortest].end
            del spans[shortest]


def _merge_levels(levels: list[_Level], limit: int) -> None:
    """Merges the most alike neighbours until `limit` are left, so that edges and areas stay."""
    while len(levels) > limit:
        errors = [_merge_error(first, second) for first, second in pairwise(levels)]
        index = errors.index(min(errors))
        levels[index : index + 2] = [_merged(levels[index], levels[index + 1])]


def _merge_error(first: _Level, second: _Level) -> float:
    """The squared error, over time, of replacing two levels by their mean."""
    a = first.counts
    b = second.counts
    distance = (
        (a.running - b.running) ** 2 + (a.unscored - b.unscored) ** 2 + (a.ready - b.ready) ** 2
    )
    return distance * first.seconds * second.seconds / (first.seconds + second.seconds)


def _merged(first: _Level, second: _Level) -> _Level:
    seconds = first.seconds + second.seconds
    means = [
        (first.seconds * a + second.seconds * b) / seconds
        for a, b in zip(first.counts, second.counts, strict=True)
    ]
    return _Level(seconds, _Counts(*means))
