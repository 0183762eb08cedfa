"""Why one run took longer than another: more work, or slower work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megarl.config.load import flatten
from megarl.report.run import Column, Run
from megarl.report.step import TRAINING, engine_waits

_FITTED = "An update's fixed time counts as {:,.0f} tokens trained, by a fit through the steps."
_UNFITTED = (
    "The steps are too few, too alike or too noisy to show an update's fixed time: it counts as 0."
)


@dataclass(frozen=True)
class Part:
    kind: str  # work, speed or other
    name: str
    unit: str  # of `first` and `second`: count, share, or s for seconds
    first: float
    second: float
    seconds: float  # that it adds to the second run


@dataclass(frozen=True)
class Comparison:
    seconds: tuple[float, float]
    parts: list[Part]  # they sum to the difference
    settings: dict[str, tuple[Any, Any]]
    note: str

    def total(self, kind: str) -> float:
        return sum(part.seconds for part in self.parts if part.kind == kind)


class _Totals(NamedTuple):
    """Each field has both runs' figures."""

    generated: Column
    trained: Column
    updates: Column
    responses: Column
    steps: Column
    engines: Column  # from here on, seconds
    waited: Column  # for the engines
    training: Column
    rewards: Column
    validation: Column
    rest: Column


def compare(a: Run, b: Run) -> Comparison:
    """Each time is a product. A change in one factor is priced at the others' means."""
    t, fits = _Totals(*np.array([_totals(a), _totals(b)]).T), [*_fit(a), *_fit(b)]
    fixed, per_token = np.mean(fits, axis=0) if fits else (0, 1)
    worth = fixed / max(per_token, fixed / 1e6, 1e-12)  # of an update, in tokens
    token, exposed = _ratio(t.engines, t.generated), _ratio(t.waited, t.engines)
    unit, step = _ratio(t.training, t.trained + worth * t.updates), _ratio(t.rest, t.steps)

    def part(kind: str, name: str, form: str, pair: Column, seconds: float) -> Part:
        return Part(kind, name, form, float(pair[0]), float(pair[1]), float(seconds))

    generated = _change(t.generated) * token.mean() * exposed.mean()
    engines = _change(t.engines) * exposed.mean()
    trained, updates = (_change(x) * unit.mean() for x in (t.trained, worth * t.updates))
    steps, training = _change(t.steps) * step.mean(), _change(t.training) - trained - updates
    reward = _ratio(t.rewards, t.responses)
    scored = _change(t.responses) * reward.mean()
    parts = [
        part("work", "tokens generated", "count", t.generated, generated),
        part("work", "tokens trained", "count", t.trained, trained),
        part("work", "updates", "count", t.updates, updates),
        part("work", "responses scored", "count", t.responses, scored),
        part("work", "steps", "count", t.steps, steps),
        part("speed", "time to generate a token", "s", token, engines - generated),
        part(
            "speed", "generation that is waited for", "share", exposed, _change(t.waited) - engines
        ),
        part("speed", "time to train on a token", "s", unit, training),
        part("speed", "hand-over and the rest of a step", "s", step, _change(t.rest) - steps),
        part("speed", "wait for a response's reward", "s", reward, _change(t.rewards) - scored),
        part("other", "validation", "s", t.validation, _change(t.validation)),
    ]
    parts = [p for p in parts if p.first or p.second or p.seconds]
    note = _FITTED.format(worth) if fits else _UNFITTED
    return Comparison((total_seconds(a), total_seconds(b)), parts, _settings(a, b), note)


def total_seconds(run: Run) -> float:
    """Of all steps. Start-up, and the time between a stop and its resume, are in none."""
    return float(run.seconds("step").sum())


def _change(pair: Column) -> float:
    return float(pair[1] - pair[0])


def _ratio(above: Column, below: Column) -> Column:
    """A run that did none of the work takes the other's."""
    ratio = above / np.where(below > 0, below, np.inf)
    return np.where(below > 0, ratio, ratio[::-1])


def _trained(run: Run) -> Column:
    tokens = run.column("perf/total_num_tokens") * (1 - run.column("perf/skipped_token_ratio"))
    return np.round(tokens * run.config.algorithm.epochs)


def _totals(run: Run) -> Column:
    work = [run.column("perf/generated_tokens"), _trained(run), run.column("training/updates")]
    length = run.column("prompt_length/mean", "response_length/mean")
    work.append(np.round(run.column("perf/total_num_tokens") / np.where(length, length, np.inf)))
    waited = engine_waits(run)[0]
    engines = run.column("perf/engine_busy_s") if run.config.rollout.gpus else waited
    times = [waited, run.seconds(*TRAINING), run.seconds("reward"), run.seconds("testing")]
    rest = run.seconds("step") - sum(times)
    return np.sum([*work, np.ones_like(rest), engines, *times, rest], axis=1)


def _fit(run: Run) -> list[tuple[float, float]]:
    """Seconds for an update and for a token, if the steps can tell. Medians resist slow steps."""
    chosen = run.steady()[0] & ((updates := run.column("training/updates")) > 0)
    x, y = (column[chosen] / updates[chosen] for column in (_trained(run), run.seconds(*TRAINING)))
    if len(x) < 5 or x.std() <= 0.03 * x.mean():
        return []
    dx, dy = x[:, None] - x, y[:, None] - y
    slope = max(float(np.median(dy[dx > 0] / dx[dx > 0])), 0)
    fixed = float(np.median(rest := y - slope * x))
    error = 1.5 * np.median(abs(rest - fixed)) * x.mean() / x.std() / len(x) ** 0.5  # of `fixed`
    return [(max(fixed, 0), slope)] if error <= y.mean() / 2 else []


def _settings(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    first, second = (
        {"--nproc": run.launch.ranks} | flatten(run.config.model_dump(mode="json"))
        for run in (a, b)
    )
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and key != "run.dir"}
