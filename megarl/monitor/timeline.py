"""What the trainer, the engines and the rewards did within a step, for `megarl report`."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from megarl.monitor.flow import Flow

MOST_SPANS, MOST_LEVELS = 32, 40  # in a step's line
# Engines count as full with half of a step's samples, or with this many on each replica.
FULL_REPLICA = 128
_WAITS = ("gen", "reward", "testing")


class Timeline:
    """The main thread enters phases. Any thread may report a flow."""

    def __init__(self, colocated: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._colocated, self._clock, self._lock = colocated, clock, threading.Lock()
        self._flow, self._phase, self._counted = Flow(0, 0, 0, 0, 0.0, 0, 0), "", 0
        self.begin()

    def begin(self) -> None:
        with self._lock:
            self._began = self._now = self._clock()
            self._spans: list[list[Any]] = []  # phase, start, end
            self._levels: list[list[float]] = []  # seconds, running, unscored, ready
            self._running = defaultdict[int, float](float)  # seconds with so many samples
            self._queued = defaultdict[str, float](float)  # seconds with no free reward worker
            self._reward_work = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """One inside another counts as the outer."""
        with self._lock:
            self._advance()
            outer, self._phase, start = self._phase, self._phase or name, self._now
        yield
        with self._lock:
            self._advance()
            self._phase = outer
            if not outer:
                self._add_span(name, start - self._began, self._now - self._began)

    def flow(self, flow: Flow) -> None:
        with self._lock:
            self._advance()
            if self._phase != "testing":
                self._reward_work += flow.reward_seconds - self._flow.reward_seconds
            self._flow = flow

    def end(self, samples: int) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics of a step that trained on so many samples, and its picture."""
        with self._lock:
            self._advance()
            _thin(self._levels, MOST_LEVELS)
            picture = {
                "spans": [[name, round(a, 4), round(b, 4)] for name, a, b in self._spans],
                "flow": [[round(s, 4), *(round(x, 1) for x in xs)] for s, *xs in self._levels],
            }
            return self._metrics(samples) if samples and self._running else {}, picture

    def _metrics(self, samples: int) -> dict[str, float]:
        flow, busy = self._flow, sum(self._running.values())
        full = max(min(samples / 2, FULL_REPLICA * flow.replicas), 1)
        filled = sum(seconds * min(n / full, 1) for n, seconds in self._running.items())
        tokens, self._counted = flow.tokens - self._counted, flow.tokens
        metrics = {
            "perf/generated_tokens": tokens,
            "perf/engine_busy_s": busy,
            "perf/engine_tail_s": busy - filled,
            "perf/reward_work_s": self._reward_work,
            "perf/reward_queued_s": sum(self._queued.values()),
            "perf/reward_queued_wait_s": self._queued["reward"],
            "perf/reward_workers": flow.reward_workers,
        }
        return metrics | ({"perf/engine_occupancy": filled / busy} if busy else {})

    def _advance(self) -> None:
        """Books the time since the last call, in which nothing changed."""
        flow, before, self._now = self._flow, self._now, self._clock()
        seconds, working = self._now - before, not self._colocated or self._phase in _WAITS
        level = [flow.running * working, flow.unscored, flow.ready]
        if self._phase != "testing" and flow.replicas:
            self._running[level[0]] += seconds * bool(level[0])
            self._queued[self._phase] += seconds * (flow.unscored > flow.reward_workers)
        if self._levels and self._levels[-1][1:] == level:
            self._levels[-1][0] += seconds
        elif seconds > 0:
            self._levels.append([seconds, *level])
            _thin(self._levels, 2 * MOST_LEVELS)

    def _add_span(self, name: str, start: float, end: float) -> None:
        spans = self._spans
        if spans and spans[-1][0] == name:
            spans[-1][2] = end
        else:
            spans.append([name, start, end])
        if len(spans) > MOST_SPANS:  # the one before the shortest takes its time
            shortest = min(range(1, len(spans)), key=lambda i: spans[i][2] - spans[i][1])
            spans[shortest - 1][2] = spans[shortest][2]
            del spans[shortest]


def _thin(levels: list[list[float]], most: int) -> None:
    """Joins the neighbours whose mean is nearest to both, so that edges and areas stay."""

    def error(a: list[float], b: list[float]) -> float:
        distance = (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2 + (a[3] - b[3]) ** 2
        return distance * a[0] * b[0] / (a[0] + b[0])

    while len(levels) > most:
        errors = [error(a, b) for a, b in pairwise(levels)]
        i = errors.index(min(errors))
        (s, *xs), (t, *ys) = levels[i : i + 2]
        means = ((s * x + t * y) / (s + t) for x, y in zip(xs, ys, strict=True))
        levels[i : i + 2] = [[s + t, *means]]
