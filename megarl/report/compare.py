"""Explains why one run took longer than another: more work, or slower work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megarl.config.load import flatten
from megarl.report.run import Column, Run
from megarl.report.step import TRAINING, engine_times

_FEWEST_FIT_STEPS = 5
_LEAST_FIT_SPREAD = 0.03  # the deviation of the updates' sizes, over their mean
_FITTED = "An update's fixed time counts as {:,.0f} tokens trained, by a fit through the steps."
_UNFITTED = (
    "The steps are too few, too alike or too noisy to show an update's fixed time: it counts as 0."
)


@dataclass(frozen=True)
class Part:
    """One cause of the difference between two runs' times."""

    kind: str  # work, speed or other
    name: str
    unit: str  # of `first` and `second`: count, share, or s for seconds
    first: float
    second: float
    seconds: float  # that it adds to the second run


@dataclass(frozen=True)
class Comparison:
    """Two runs' times, the causes of the difference, and the settings that differ."""

    seconds: tuple[float, float]
    parts: list[Part]  # they sum to the difference
    settings: dict[str, tuple[Any, Any]]
    note: str

    def total(self, kind: str) -> float:
        return sum(part.seconds for part in self.parts if part.kind == kind)


class _Totals(NamedTuple):
    """Sums over all steps. Each field is a pair: the first run's figure and the second's."""

    tokens_generated: Column
    tokens_trained: Column
    updates: Column
    responses: Column
    steps: Column
    engine_seconds: Column
    engine_wait_seconds: Column
    training_seconds: Column
    reward_seconds: Column
    validation_seconds: Column
    other_seconds: Column


class _UpdateCost(NamedTuple):
    """The seconds of an update, as a line through its number of tokens."""

    fixed: float
    per_token: float


def compare(first: Run, second: Run) -> Comparison:
    """Splits the difference in time into parts that add up to it.

    Each time is an amount of work times its cost. A change in the amount is priced at the two
    runs' mean cost, and the rest is put down to speed.
    """
    totals = _Totals(*np.array([_totals(first), _totals(second)]).T)
    fits = [fit for fit in map(_fit_update_cost, (first, second)) if fit]
    update_tokens = _update_in_tokens(fits)
    parts = _generation_parts(totals) + _training_parts(totals, update_tokens)
    reward_work, reward_speed = _split(
        totals.reward_seconds, totals.responses, "responses scored", "wait for a response's reward"
    )
    step_work, step_speed = _split(
        totals.other_seconds, totals.steps, "steps", "hand-over and the rest of a step"
    )
    parts += [reward_work, step_work, step_speed, reward_speed]
    validation = totals.validation_seconds
    parts.append(_part("other", "validation", "s", validation, _change(validation)))

    parts = [part for part in parts if part.first or part.second or part.seconds]
    parts.sort(key=lambda part: ("work", "speed", "other").index(part.kind))
    return Comparison(
        seconds=(first.total_seconds, second.total_seconds),
        parts=parts,
        settings=_differing_settings(first, second),
        note=_FITTED.format(update_tokens) if fits else _UNFITTED,
    )


def _generation_parts(totals: _Totals) -> list[Part]:
    """The wait for engines is tokens * time for a token * the share that is waited for."""
    per_token = _ratio(totals.engine_seconds, totals.tokens_generated)
    waited_share = _ratio(totals.engine_wait_seconds, totals.engine_seconds)
    from_tokens = _change(totals.tokens_generated) * per_token.mean() * waited_share.mean()
    from_engines = _change(totals.engine_seconds) * waited_share.mean()
    from_waiting = _change(totals.engine_wait_seconds) - from_engines
    return [
        _part("work", "tokens generated", "count", totals.tokens_generated, from_tokens),
        _part("speed", "time to generate a token", "s", per_token, from_engines - from_tokens),
        _part("speed", "generation that is waited for", "share", waited_share, from_waiting),
    ]


def _training_parts(totals: _Totals, update_tokens: float) -> list[Part]:
    """Training time is tokens * time for a token, with an update counted as `update_tokens`."""
    updates_as_tokens = update_tokens * totals.updates
    per_token = _ratio(totals.training_seconds, totals.tokens_trained + updates_as_tokens)
    from_tokens = _change(totals.tokens_trained) * per_token.mean()
    from_updates = _change(updates_as_tokens) * per_token.mean()
    from_speed = _change(totals.training_seconds) - from_tokens - from_updates
    return [
        _part("work", "tokens trained", "count", totals.tokens_trained, from_tokens),
        _part("work", "updates", "count", totals.updates, from_updates),
        _part("speed", "time to train on a token", "s", per_token, from_speed),
    ]


def _split(seconds: Column, count: Column, work_name: str, speed_name: str) -> tuple[Part, Part]:
    """Splits a time that is a count * a cost into its parts of work and of speed."""
    cost = _ratio(seconds, count)
    from_count = _change(count) * cost.mean()
    work = _part("work", work_name, "count", count, from_count)
    speed = _part("speed", speed_name, "s", cost, _change(seconds) - from_count)
    return work, speed


def _part(kind: str, name: str, unit: str, pair: Column, seconds: float) -> Part:
    return Part(kind, name, unit, float(pair[0]), float(pair[1]), float(seconds))


def _change(pair: Column) -> float:
    return float(pair[1] - pair[0])


def _ratio(amount: Column, work: Column) -> Column:
    """Each run's amount for a unit of work. A run that did none takes the other's."""
    ratio = amount / np.where(work > 0, work, np.inf)
    return np.where(work > 0, ratio, ratio[::-1])


def _tokens_trained(run: Run) -> Column:
    tokens = run.column("perf/total_num_tokens") * (1 - run.column("perf/skipped_token_ratio"))
    return np.round(tokens * run.config.algorithm.epochs)


def _totals(run: Run) -> Column:
    """One run's figures, in the order of the fields of `_Totals`."""
    mean_length = run.column("prompt_length/mean", "response_length/mean")
    tokens = run.column("perf/total_num_tokens")
    responses = np.round(tokens / np.where(mean_length, mean_length, np.inf))
    engine_wait = engine_times(run).wait
    training = run.seconds(*TRAINING)
    reward = run.seconds("reward")
    validation = run.seconds("testing")
    columns = _Totals(
        tokens_generated=run.column("perf/generated_tokens"),
        tokens_trained=_tokens_trained(run),
        updates=run.column("training/updates"),
        responses=responses,
        steps=np.ones_like(run.steps),
        engine_seconds=run.column("perf/engine_busy_s") if run.config.rollout.gpus else engine_wait,
        engine_wait_seconds=engine_wait,
        training_seconds=training,
        reward_seconds=reward,
        validation_seconds=validation,
        other_seconds=run.seconds("step") - (engine_wait + training + reward + validation),
    )
    return np.array([column.sum() for column in columns])


def _fit_update_cost(run: Run) -> _UpdateCost | None:
    """Fits a line through the steady steps' updates. None if they can't show its fixed time.

    The fit is Theil and Sen's, whose medians resist a few slow steps.
    """
    updates = run.column("training/updates")
    chosen = run.steady() & (updates > 0)
    tokens = _tokens_trained(run)[chosen] / updates[chosen]
    seconds = run.seconds(*TRAINING)[chosen] / updates[chosen]
    if len(tokens) < _FEWEST_FIT_STEPS or tokens.std() <= _LEAST_FIT_SPREAD * tokens.mean():
        return None
    more_tokens = tokens[:, None] - tokens
    more_seconds = seconds[:, None] - seconds
    slopes = more_seconds[more_tokens > 0] / more_tokens[more_tokens > 0]
    per_token = max(float(np.median(slopes)), 0)
    intercepts = seconds - per_token * tokens
    fixed = float(np.median(intercepts))
    noise = 1.5 * np.median(abs(intercepts - fixed))  # about a standard deviation
    standard_error = noise * tokens.mean() / tokens.std() / len(tokens) ** 0.5
    return _UpdateCost(max(fixed, 0), per_token) if standard_error <= seconds.mean() / 2 else None


def _update_in_tokens(fits: list[_UpdateCost]) -> float:
    """The number of tokens, at most a million, that take as long as an update's fixed time."""
    if not fits:
        return 0
    fixed, per_token = np.mean(fits, axis=0)
    return float(fixed / max(per_token, fixed / 1e6, 1e-12))


def _differing_settings(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    before = _settings(first)
    after = _settings(second)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and key != "run.dir"
    }


def _settings(run: Run) -> dict[str, Any]:
    return {"--nproc": run.launch.ranks} | flatten(run.config.model_dump(mode="json"))
