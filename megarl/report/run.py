"""A run directory, read into columns."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from megarl.config.load import load_config
from megarl.config.schema import Config
from megarl.config.section import Amount, Count
from megarl.errors import InputError
from megarl.monitor.journal import DETAILED_STEPS

Column = NDArray[np.float64]
STEADY_STEPS = 200
# A week of short steps is a gigabyte of tags, of which the report needs a third.
_KEPT = re.compile(
    r"timing_s/|staleness/|val-core/|val/loss|critic/(score/|vf_)|train(ing)?/|rollout/"
    r"|response_length/|prompt_length/mean"
    r"|perf/(engine|reward|generated|total|skipped)|actor/(entropy|kl_per|reward_kl|grad|pg_clip)"
)


class Launch(BaseModel):
    ranks: Count
    steps: int
    settings: str  # a digest


class Text(BaseModel):
    prompt: str
    response: str
    reward: float
    finish: str | None


class Line(BaseModel):
    """Of timeline.jsonl."""

    step: Count
    launch: Launch | None = None
    lengths: tuple[Amount, Amount, Amount, Amount, Amount]
    staleness: list[Annotated[int, Field(ge=0)]] = []
    spans: list[tuple[str, Amount, Amount]] = []
    flow: list[tuple[Amount, Amount, Amount, Amount]] = []
    texts: list[Text] = []


@dataclass
class Run:
    path: Path
    config: Config
    steps: Column  # from the first that this directory holds; no step 0
    tags: dict[str, tuple[Column, Column]]  # the steps that have it, and its values
    launches: dict[int, Launch]  # by their first step
    lengths: Column  # a row of percentiles for each step
    staleness: Counter[int]  # samples of each age
    detail: list[Line]  # the newest
    texts: list[Line]  # the first and the newest

    @property
    def launch(self) -> Launch:
        return self.launches[max(self.launches)]

    def column(self, *tags: str) -> Column:
        """The sum of the tags at each step. One that is absent counts as 0."""
        total = np.zeros(len(self.steps))
        for steps, values in (self.tags[tag] for tag in tags if tag in self.tags):
            total[np.isin(self.steps, steps)] += np.nan_to_num(values[np.isin(steps, self.steps)])
        return total

    def seconds(self, *phases: str) -> Column:
        return self.column(*(f"timing_s/{phase}" for phase in phases))

    def under_way(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The steps after those that fill the pipeline, and those before it drains."""
        firsts, ahead = np.array(sorted(self.launches)), self.config.rollout.max_staleness
        own = firsts[np.searchsorted(firsts, self.steps, "right") - 1]
        return self.steps > own + ahead, self.steps <= self.launch.steps - ahead

    def steady(self) -> tuple[NDArray[np.bool_], bool]:
        """The newest steps that show the present settings at work, and whether any is warm.

        Each condition holds unless it would leave nothing.
        """
        steps, ahead = self.steps, self.config.rollout.max_staleness
        firsts = sorted(self.launches)
        own = np.searchsorted(firsts, steps, "right") - 1
        now = self.launch.ranks, self.launch.settings
        same = [(self.launches[s].ranks, self.launches[s].settings) == now for s in firsts]
        limit, chosen = self.column("response_length/limit"), np.array(same)[own]
        warm, fed = self.under_way()
        is_warm, validated = bool((chosen & warm).any()), steps[self.seconds("testing") > 0]
        for condition in (
            warm,
            limit == limit[-1],
            fed,
            ~np.isin(steps, self.config.run.profile),
            # Groups that run ahead go on during validation, and the next step finds them done.
            ~np.isin(steps, [*validated, *validated + 1] if ahead else []),
        ):
            chosen = chosen & condition if (chosen & condition).any() else chosen
        return chosen & (steps >= steps[chosen][-STEADY_STEPS:][0]), is_warm


def read_run(path: Path) -> Run:
    _check_folder(path)
    lines, tags = _read_timeline(path / "timeline.jsonl"), _read_metrics(path / "metrics.jsonl")
    try:
        config = load_config(str(path / "config.yaml"))
    except InputError as error:
        raise InputError(f"{path / 'config.yaml'} is not as megarl wrote it: {error}") from None
    # In a live run, either file may be a step ahead.
    timed, seconds = tags.get("timing_s/step", (np.empty(0), np.empty(0)))
    whole = np.isin(lines["steps"], timed[seconds > 0])
    if not whole.any():
        raise InputError(f"{path} has no finished step yet. Try again after the first.")
    lines |= {"steps": lines["steps"][whole], "lengths": lines["lengths"][whole]}
    lines["detail"] = [line for line in lines["detail"] if line.step in lines["steps"]]
    lines["launches"] = {s: x for s, x in lines["launches"].items() if s <= lines["steps"][-1]}
    return Run(path, config, tags=tags, **lines)


def _check_folder(path: Path) -> None:
    try:
        if not path.is_dir():
            fact = "is a file" if path.exists() else "does not exist"
            raise InputError(f"{path} {fact}. Name a run's directory, its run.dir.")
        if not (path / "config.yaml").is_file():
            inner = sorted(found.parent for found in path.glob("*/timeline.jsonl"))
            hint = f"Did you mean {inner[-1]}?" if inner else "Name the run.dir of a run."
            raise InputError(f"{path} has no config.yaml, so it is no run directory. {hint}")
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    for name in ("metrics.jsonl", "timeline.jsonl"):
        if not (path / name).exists():
            raise InputError(f"{path} has no {name}. A run writes it as its first step ends.")


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its place. A last line that is still being written is passed over."""
    last = -1
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                place = f"{path}, line {number}"
                if not text.strip():
                    continue
                try:
                    record = json.loads(text)
                except (ValueError, RecursionError):
                    if (number > 1 or text.startswith(b'{"')) and not text.endswith(b"\n"):
                        return
                    raise InputError(f"{place} is not JSON. Restore or remove it.") from None
                step = record.get("step") if isinstance(record, dict) else None
                if type(step) is not int or not 0 <= step < 2**53:
                    raise InputError(f"{place}: step is {step!r:.40}, but must be a whole number.")
                if step <= last:
                    raise InputError(f"{place}: step {step} follows {last}. Keep one run's lines.")
                last = step
                yield place, record
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


def _read_metrics(path: Path) -> dict[str, tuple[Column, Column]]:
    found = defaultdict[str, "array[float]"](lambda: array("d"))
    kept = cache(_KEPT.match)
    for place, record in _records(path):
        step = record["step"]
        for tag, value in record.items():
            try:
                if kept(tag):
                    found[tag].extend((step, math.nan if value is None else value))
            except (TypeError, OverflowError):
                raise InputError(f"{place}: {tag} is {value!r:.40}, not a number.") from None
    pairs = {tag: np.frombuffer(values).reshape(-1, 2).T for tag, values in found.items()}
    return {tag: (s, np.where(np.isfinite(x), x, np.nan)) for tag, (s, x) in pairs.items()}


def _read_timeline(path: Path) -> dict[str, Any]:
    rows, launches, ages = array("d"), dict[int, Launch](), Counter[int]()
    detail, texts = deque[Line](maxlen=DETAILED_STEPS), list[Line]()
    for place, record in _records(path):
        try:
            line = Line.model_validate(record)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{place}: {problem['loc'][0]}: {problem['msg']}.") from None
        if line.launch:
            launches[line.step] = line.launch
        if not launches:
            raise InputError(f"{place} lacks `launch`. Restore the file's first line.")
        rows.extend((line.step, *line.lengths))
        ages.update(dict(enumerate(line.staleness)))
        detail.extend([line] if line.spans else [])
        texts = [*texts[:1], line] if line.texts else texts
    table = np.array(rows).reshape(-1, 6)
    columns = {"steps": table[:, 0], "lengths": table[:, 1:], "launches": launches}
    return columns | {"staleness": ages, "detail": list(detail), "texts": texts}
