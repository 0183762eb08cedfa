"""The run directory, which rank 0 alone writes."""

import json
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from megarl.config.load import dump_config
from megarl.config.schema import Config
from megarl.monitor import board
from megarl.monitor.guard import LogGuard
from megarl.monitor.wandb_log import STEP, start_wandb

# Checkpoints first: if a kill interrupts their move, what is left can't be resumed from.
OUTPUTS = (
    "checkpoints",
    "config.yaml",
    "metrics.jsonl",
    "timeline.jsonl",
    "tensorboard",
    "samples",
    "validation",
    "profile",
    "wandb_id",
    "report.html",
    "comparison.html",
)
_LOGS = {"metrics.jsonl": "the metrics", "timeline.jsonl": "the timeline"}


class RunDirectory:
    """A run's config, metrics, timeline and charts. On a full disk, logs wait in memory."""

    def __init__(self, path: Path, config: Config, logged: int, guard: LogGuard) -> None:
        """Drops what an earlier attempt wrote after the step `logged`."""
        self.path = path
        self._guard = guard
        self._step = max(logged, 0)  # the last that has ended
        self._events = f"tensorboard/events.out.tfevents.{time.time():.6f}"
        self._unwritten = defaultdict[str, bytearray](bytearray)
        self._unwritten[self._events] += board.file_header()
        _drop_later_steps(path, logged)
        with guard.writing("the config", self._step):
            draft = path / ".config.yaml"
            draft.write_text(dump_config(config), "utf-8")
            draft.replace(path / "config.yaml")
        self._wandb = start_wandb(config, path)

    def line(self, name: str, step: int, record: Mapping[str, object]) -> None:
        """Adds a line to the log `name`. It is written when the step ends."""
        self._unwritten[name] += json.dumps({"step": step, **record}).encode() + b"\n"

    def scalars(self, step: int, metrics: dict[str, float]) -> None:
        """Logs the metrics and ends the step: all of it is on the disk before its checkpoint."""
        finite = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}
        self.line("metrics.jsonl", step, finite)
        self._unwritten[self._events] += board.scalars(step, metrics)
        self._step = step
        self._flush()
        if self._wandb:
            with self._guard.writing("the W&B log", step):
                self._wandb.log({**metrics, STEP: step})

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        self._unwritten[self._events] += board.histogram(step, tag, np.asarray(values, float))

    def texts(self, step: int, tag: str, texts: Sequence[str]) -> None:
        self._unwritten[self._events] += board.texts(step, tag, texts)

    def close(self) -> None:
        if self._guard.losses():  # there may be room by now
            self._flush()
        if self._wandb:
            with self._guard.writing("the W&B log", self._step):
                self._wandb.finish(exit_code=int(sys.exception() is not None))

    def _flush(self) -> None:
        for name, unwritten in self._unwritten.items():
            what = _LOGS.get(name, "the TensorBoard events")
            with self._guard.writing(what, self._step):
                (self.path / name).parent.mkdir(exist_ok=True)
                with (self.path / name).open("ab", buffering=0) as file:
                    while unwritten:
                        count = file.write(unwritten)  # a disk that fills takes only a part
                        del unwritten[:count]
                    os.fsync(file.fileno())
                self._guard.recovered(what)


def _drop_later_steps(path: Path, logged: int) -> None:
    for name in _LOGS:
        _cut_lines(path / name, logged)
    for events in path.glob("tensorboard/events.out.tfevents.*"):
        board.cut_after(events, logged)
    for folder in ("samples", "validation", "profile"):
        for file in path.glob(f"{folder}/step_*"):
            named = re.match(r"step_([0-9]+)", file.name)
            # A step that a signal cut short of its logs keeps its samples.
            if named and int(named[1]) > logged + 1:
                file.unlink()


def _cut_lines(path: Path, step: int) -> None:
    """Truncates a log after this step, or at a last line that a kill has torn."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        end = 0
        for line in file:
            found = re.match(rb'\{"step": ([0-9]+)', line)
            if not line.endswith(b"\n") or (found and int(found[1]) > step):
                break
            end += len(line)
        file.truncate(end)
