"""Reads and checks the files of a run directory."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.monitor.journal import DETAILED_STEPS
from megarl.report.run import EMPTY_CURVE, Column, Curve, Launch, Run, StepRecord

# A week of short steps is a gigabyte of tags, of which the report needs a third.
_NEEDED_TAGS = re.compile(
    r"timing_s/|staleness/|val-core/|val/loss|critic/(score/|vf_)|train(ing)?/|rollout/"
    r"|tools/seconds/|response_length/|prompt_length/mean|experts/|teacher/kl|val/teacher_kl"
    r"|perf/(engine|reward|generated|total|skipped)|actor/(entropy|kl_per|reward_kl|grad|pg_clip)"
)
_STEP_LIMIT = 2**53  # steps are kept as floats


class _Timeline(NamedTuple):
    """What timeline.jsonl holds. The fields are described in `Run`."""

    steps: Column
    lengths: Column
    launches: dict[int, Launch]
    staleness: Counter[int]
    detailed: list[StepRecord]
    with_texts: list[StepRecord]


def read_run(path: Path) -> Run:
    """Reads the finished steps of a run, which may still be going."""
    _check_folder(path)
    timeline = _read_timeline(path / "timeline.jsonl")
    curves = _read_metrics(path / "metrics.jsonl")
    try:
        config = load_config(str(path / "config.yaml"))
    except InputError as error:
        raise InputError(f"{path / 'config.yaml'} is not as megarl wrote it: {error}") from None

    # In a live run, either file may be a step ahead of the other.
    step_times = curves.get("timing_s/step", EMPTY_CURVE)
    finished = np.isin(timeline.steps, step_times.steps[step_times.values > 0])
    if not finished.any():
        raise InputError(f"{path} has no finished step yet. Try again after the first.")
    steps = timeline.steps[finished]
    return Run(
        path=path,
        config=config,
        steps=steps,
        curves=curves,
        launches={step: launch for step, launch in timeline.launches.items() if step <= steps[-1]},
        lengths=timeline.lengths[finished],
        staleness=timeline.staleness,
        detailed=[record for record in timeline.detailed if record.step in steps],
        with_texts=timeline.with_texts,
    )


def _check_folder(path: Path) -> None:
    try:
        if not path.is_dir():
            fact = "is a file" if path.exists() else "does not exist"
            raise InputError(f"{path} {fact}. Name a run's directory, its run.dir.")
        if not (path / "config.yaml").is_file():
            inner_runs = sorted(file.parent for file in path.glob("*/timeline.jsonl"))
            hint = f"Did you mean {inner_runs[-1]}?" if inner_runs else "Name the run.dir of a run."
            raise InputError(f"{path} has no config.yaml, so it is no run directory. {hint}")
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    for name in ("metrics.jsonl", "timeline.jsonl"):
        if not (path / name).exists():
            raise InputError(f"{path} has no {name}. A run writes it as its first step ends.")


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of a file, after its place for messages. An unfinished last line is skipped."""
    previous_step = -1
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                place = f"{path}, line {number}"
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    could_be_record = number > 1 or line.startswith(b'{"')
                    if could_be_record and not line.endswith(b"\n"):
                        return
                    raise InputError(f"{place} is not JSON. Restore or remove it.") from None
                previous_step = _checked_step(record, previous_step, place)
                yield place, record
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


def _checked_step(record: Any, previous_step: int, place: str) -> int:
    step = record.get("step") if isinstance(record, dict) else None
    if type(step) is not int or not 0 <= step < _STEP_LIMIT:
        raise InputError(f"{place}: step is {step!r:.40}, but must be a whole number.")
    if step <= previous_step:
        raise InputError(f"{place}: step {step} follows {previous_step}. Keep one run's lines.")
    return step


def _read_metrics(path: Path) -> dict[str, Curve]:
    # Steps and values in turn, in arrays: lists of floats would take four times the memory.
    points = defaultdict[str, "array[float]"](lambda: array("d"))
    is_needed = cache(_NEEDED_TAGS.match)
    for place, record in _records(path):
        step = record["step"]
        for tag, value in record.items():
            if not is_needed(tag):
                continue
            try:
                points[tag].extend((step, math.nan if value is None else value))
            except (TypeError, OverflowError):
                raise InputError(f"{place}: {tag} is {value!r:.40}, not a number.") from None
    curves = {}
    for tag, numbers in points.items():
        steps, values = np.frombuffer(numbers).reshape(-1, 2).T
        curves[tag] = Curve(steps, np.where(np.isfinite(values), values, np.nan))
    return curves


def _read_timeline(path: Path) -> _Timeline:
    steps = array("d")
    lengths = array("d")
    launches: dict[int, Launch] = {}
    staleness: Counter[int] = Counter()
    detailed: deque[StepRecord] = deque(maxlen=DETAILED_STEPS)
    with_texts: list[StepRecord] = []
    for place, fields in _records(path):
        try:
            record = StepRecord.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{place}: {problem['loc'][0]}: {problem['msg']}.") from None
        if record.launch:
            launches[record.step] = record.launch
        if not launches:
            raise InputError(f"{place} lacks `launch`. Restore the file's first line.")
        steps.append(record.step)
        lengths.extend(record.lengths)
        staleness.update(dict(enumerate(record.staleness)))
        if record.spans:
            detailed.append(record)
        if record.texts:
            with_texts = [*with_texts[:1], record]
    percentiles = np.array(lengths).reshape(-1, 5)
    return _Timeline(np.array(steps), percentiles, launches, staleness, list(detailed), with_texts)
