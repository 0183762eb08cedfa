"""What a callback is told as a run goes on."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Event:
    """What all events have."""

    step: int
    run_dir: Path
    _stop_flag: threading.Event = field(repr=False)

    def stop(self) -> None:
        """Has all ranks stop after this event's step, with a checkpoint."""
        self._stop_flag.set()


@dataclass(frozen=True)
class StartEvent(Event):
    """The models are loaded. `step` is 0, or that of the checkpoint from which the run goes on."""

    config: dict[str, Any]  # every setting, as in config.yaml
    steps: int  # the planned last step


@dataclass(frozen=True)
class ScoredSample:
    """A response with its reward. Its fields are those of a kept sample."""

    group: int
    member: int
    data_source: str
    prompt: str
    response: str
    reward: float
    extras: dict[str, float]
    finish: str | None  # "stop" or "length"
    prompt_ids: list[int]
    response_ids: list[int]
    left_out: bool = False  # it has no reward, and isn't trained on


@dataclass(frozen=True)
class SamplesEvent(Event):
    """A step has its samples, and is about to train on them."""

    samples: list[ScoredSample]  # of all ranks


@dataclass(frozen=True)
class ValidationEvent(Event):
    """A validation has ended. At step 0 it is the one before training."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class StepEvent(Event):
    """A step has ended, and is logged."""

    metrics: dict[str, float]  # as in metrics.jsonl


@dataclass(frozen=True)
class SaveEvent(Event):
    """The checkpoint of `step` is whole."""

    path: Path
