"""Why one run took longer than another: more work, or slower work."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megarl.config.load import flatten
from megarl.report.run import Run
from megarl.report.step import HANDOVER, TRAINING, UPDATES

_SPEEDS = {
    "tokens generated": "time to generate a token",
    "tokens trained": "time to train on a token",
    "updates": "fixed time of an update",
    "steps": "hand-over and the rest of a step",
}
_UNFITTED = (
    "The steps are too few or too alike to tell an update's fixed time from that of its tokens, "
    "so all of it counts under tokens trained."
)


@dataclass(frozen=True)
class Part:
    kind: str  # work, speed or other
    name: str
    unit: str  # of `first` and `second`: a count, or seconds
    first: float
    second: float
    seconds: float  # that it adds to the second run


@dataclass(frozen=True)
class Comparison:
    seconds: tuple[float, float]
    parts: list[Part]  # they sum to the difference
    settings: dict[str, tuple[Any, Any]]
    notes: list[str]

    def total(self, kind: str) -> float:
        return sum(part.seconds for part in self.parts if part.kind == kind)


def compare(a: Run, b: Run) -> Comparison:
    """Time is amount times cost. A change in either is priced at the mean of the other."""
    fits = [_update_cost(a), _update_cost(b)]
    known = next((fit for fit in fits if fit is not None), 0.0)
    (work_a, rest_a), (work_b, rest_b) = (
        _account(run, known if fit is None else fit) for run, fit in zip((a, b), fits, strict=True)
    )
    work, speed = [], []
    for name, label in _SPEEDS.items():
        (m, s), (n, t) = work_a[name], work_b[name]
        c, d = s / m if m else t / n if n else 0, t / n if n else s / m if m else 0
        work.append(Part("work", name, "count", m, n, more := (n - m) * (c + d) / 2))
        speed.append(Part("speed", label, "s", c, d, t - s - more))
    for name, s in rest_a.items():
        kind = "other" if name == "validation" else "speed"
        speed.append(Part(kind, name, "s", s, rest_b[name], rest_b[name] - s))
    parts = [part for part in work + speed if part.first or part.second or part.seconds]
    notes = [_UNFITTED] * (fits == [None, None])
    return Comparison((total_seconds(a), total_seconds(b)), parts, _settings(a, b), notes)


def total_seconds(run: Run) -> float:
    """Of all steps. Start-up, and the time between a stop and its resume, are in none."""
    return float(run.seconds("step").sum())


def _trained(run: Run) -> np.ndarray:
    tokens = run.column("perf/total_num_tokens") * (1 - run.column("perf/skipped_token_ratio"))
    return tokens * run.config.algorithm.epochs


def _account(
    run: Run, per_update: float
) -> tuple[dict[str, tuple[float, float]], dict[str, float]]:
    """Each kind of work with its amount and seconds, and the seconds that have no amount."""

    def seconds(*phases: str) -> float:
        return float(run.seconds(*phases).sum())

    settings, updates = run.config.rollout, float(run.column("training/updates").sum())
    waited = 0 if settings.replay else seconds("gen")
    engines = float(run.column("perf/engine_busy_s").sum()) if settings.gpus else waited
    fixed = min(per_update * updates, seconds(*UPDATES))
    rest = total_seconds(run) - waited - seconds("reward", "testing", *TRAINING, *HANDOVER)
    work = {
        "tokens generated": (float(run.column("perf/generated_tokens").sum()), engines),
        "tokens trained": (round(_trained(run).sum()), seconds(*TRAINING) - fixed),
        "updates": (updates, fixed),
        "steps": (len(run.steps), seconds(*HANDOVER) + rest),
    }
    return work, {
        "generation hidden behind training": waited - engines,
        "waiting for rewards": seconds("reward"),
        "validation": seconds("testing"),
    }


def _update_cost(run: Run) -> float | None:
    """Where a line through the steps' update times meets 0 tokens. Medians resist slow steps."""
    chosen = run.steady()[0] & ((updates := run.column("training/updates")) > 0)
    x, y = (column[chosen] / updates[chosen] for column in (_trained(run), run.seconds(*UPDATES)))
    if len(x) < 5 or x.std() <= 0.03 * x.mean():
        return None
    dx, dy = x[:, None] - x, y[:, None] - y
    slope = max(np.median(dy[dx > 0] / dx[dx > 0]), 0)
    return max(float(np.median(y - slope * x)), 0)


def _settings(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    first, second = (
        {"--nproc": run.launch.ranks} | flatten(run.config.model_dump(mode="json"))
        for run in (a, b)
    )
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and key != "run.dir"}
