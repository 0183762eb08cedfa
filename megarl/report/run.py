"""A run's metrics and timeline, as columns with one value for each step."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from megarl.config.schema import Config
from megarl.config.section import Amount, Count

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
PaceRow = tuple[Amount, Amount, Amount, Amount, Amount]  # seconds, then four counts of work
STEADY_STEPS = 200  # the most that the mean step is taken over


class Curve(NamedTuple):
    """A metric's values at the steps that logged it. One that was not finite is NaN."""

    steps: Column
    values: Column


EMPTY_CURVE = Curve(np.empty(0), np.empty(0))


class Launch(BaseModel):
    """One start of a run: the first, or a resume."""

    ranks: Count
    steps: int  # that the run plans to take
    settings: str  # a digest


class SampleText(BaseModel):
    prompt: str
    response: str
    reward: float
    finish: str | None
    passages: list[tuple[Literal["prompt", "sampled", "inserted"], str]] = []  # of an episode
    images: list[Annotated[str, Field(pattern=r"^data:image/jpeg;base64,")]] = []


class StepRecord(BaseModel):
    """A line of timeline.jsonl."""

    step: Count
    launch: Launch | None = None  # on the first step after a start
    # Of the responses: the shortest, the 10th, 50th and 90th percentiles, and the longest.
    lengths: tuple[Amount, Amount, Amount, Amount, Amount]
    staleness: list[Annotated[int, Field(ge=0)]] = []  # the samples of each age
    spans: list[tuple[str, Amount, Amount]] = []  # the trainer's phases: name, start and end
    # For each interval: its seconds, samples running, samples unscored, and groups ready.
    flow: list[tuple[Amount, Amount, Amount, Amount]] = []
    texts: list[SampleText] = []
    paces: dict[str, dict[str, PaceRow]] = {}  # by kind of replica, then by its name

    @property
    def validates(self) -> bool:
        return any(phase == "testing" for phase, _, _ in self.spans)


@dataclass
class Run:
    """What the report knows of a run directory. Columns and masks line up with `steps`."""

    path: Path
    config: Config
    steps: Column  # from the first that this directory holds; no step 0
    curves: dict[str, Curve]  # by tag
    launches: dict[int, Launch]  # by their first step
    lengths: Column  # a row of percentiles for each step
    staleness: Counter[int]  # the samples of each age
    detailed: list[StepRecord]  # the newest steps that have spans
    with_texts: list[StepRecord]  # the first and the newest step that have texts

    @property
    def launch(self) -> Launch:
        """The newest start."""
        return self.launches[max(self.launches)]

    @property
    def total_seconds(self) -> float:
        """The time of all steps, without start-up or the time between a stop and its resume."""
        return float(self.seconds("step").sum())

    def column(self, *tags: str) -> Column:
        """The sum of the tags at each step. One that is absent counts as 0."""
        total = np.zeros(len(self.steps))
        for tag in tags:
            steps, values = self.curves.get(tag, EMPTY_CURVE)
            total[np.isin(self.steps, steps)] += np.nan_to_num(values[np.isin(steps, self.steps)])
        return total

    def seconds(self, *phases: str) -> Column:
        """The time that the phases took together at each step."""
        return self.column(*(f"timing_s/{phase}" for phase in phases))

    def warmed_up(self) -> Mask:
        """The steps after those that fill the pipeline at each start."""
        warm: Mask = self.steps > self._launch_steps() + self.config.rollout.max_staleness
        return warm

    def before_draining(self) -> Mask:
        """The steps before the run's last ones, in which the pipeline empties."""
        return self.steps <= self.launch.steps - self.config.rollout.max_staleness

    def with_current_settings(self) -> Mask:
        """The steps that ran with the ranks and settings of the newest start."""
        current = (self.launch.ranks, self.launch.settings)
        first_steps = [
            step
            for step, launch in self.launches.items()
            if (launch.ranks, launch.settings) == current
        ]
        return np.isin(self._launch_steps(), first_steps)

    def steady(self) -> Mask:
        """The newest steps that show the current settings at work, undisturbed."""
        limit = self.column("response_length/limit")
        conditions = [
            self.warmed_up(),
            limit == limit[-1],
            self.before_draining(),
            ~np.isin(self.steps, self.config.run.profile),
        ]
        if self.config.rollout.max_staleness:
            # Groups that run ahead go on during validation, and the next step finds them done.
            validated = self.steps[self.seconds("testing") > 0]
            conditions.append(~np.isin(self.steps, [*validated, *(validated + 1)]))
        chosen = self.with_current_settings()
        for condition in conditions:
            if (chosen & condition).any():  # one that would leave nothing is dropped
                chosen = chosen & condition
        oldest: float = self.steps[chosen][-STEADY_STEPS:][0]
        return chosen & (self.steps >= oldest)

    def _launch_steps(self) -> Column:
        """For each step, the first step of the start that ran it."""
        first_steps = np.array(sorted(self.launches))
        return first_steps[np.searchsorted(first_steps, self.steps, "right") - 1]
