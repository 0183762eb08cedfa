"""The run directory, which rank 0 alone writes."""

import io
import json
import math
import os
import re
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from megarl.config.load import dump_config
from megarl.config.schema import Config
from megarl.monitor.console import printable, warn
from megarl.monitor.wandb_log import start_wandb

# Checkpoints first: if a kill interrupts their move, what is left can't be resumed from.
OUTPUTS = (
    *("checkpoints", "config.yaml", "metrics.jsonl", "timeline.jsonl", "tensorboard"),
    *("samples", "profile", "wandb_id", "report.html", "comparison.html"),
)


class RunDirectory:
    """On a full disk, metrics and events wait in memory, and the rest is skipped."""

    def __init__(self, path: Path, config: Config, logged: int) -> None:
        """Drops what an earlier attempt wrote after the step `logged`."""
        self.path, self._failing = path, False
        self._unwritten = defaultdict[str, bytearray](bytearray)
        self._events = f"tensorboard/events.out.tfevents.{time.time():.6f}"
        self._event(0, file_version="brain.Event:2")
        _cut_lines(path / "metrics.jsonl", logged)
        _cut_lines(path / "timeline.jsonl", logged)
        for events in path.glob("tensorboard/events.out.tfevents.*"):
            _cut_events(events, logged)
        for file in (*path.glob("samples/step_*"), *path.glob("profile/step_*")):
            # A step that a signal cut short of its logs keeps its samples.
            if (found := re.match(r"step_([0-9]+)", file.name)) and int(found[1]) > logged + 1:
                file.unlink()
        with self.writing():
            (path / "tensorboard").mkdir(exist_ok=True)
            (draft := path / ".config.yaml").write_text(dump_config(config), "utf-8")
            draft.replace(path / "config.yaml")
        self._wandb = start_wandb(config, path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failing:
                warn(f"{self.path} can't be written ({error.strerror}). Training goes on.")
            self._failing = True

    def line(self, name: str, step: int, record: Mapping[str, object]) -> None:
        self._unwritten[name] += json.dumps({"step": step, **record}).encode() + b"\n"

    def scalars(self, step: int, metrics: dict[str, float]) -> None:
        """Ends the step. All of it is on the disk before its checkpoint can be."""
        finite = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}
        self.line("metrics.jsonl", step, finite)
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self._event(step, summary=Summary(value=values))
        for name, rest in self._unwritten.items():
            with self.writing(), (self.path / name).open("ab", buffering=0) as file:
                while rest:
                    del rest[: file.write(rest)]
                os.fsync(file.fileno())
        self._failing = any(self._unwritten.values())
        if self._wandb:
            self._wandb.log(metrics, step=step)

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        if (finite := np.isfinite(array := np.asarray(values, float))).any():
            self._event(step, summary=summary.histogram(tag, array[finite], 32))

    def texts(self, step: int, tag: str, texts: Sequence[str]) -> None:
        text = "\n\n---\n\n".join(map(as_code_block, texts))
        self._event(step, summary=summary.text(tag, text))

    def _event(self, step: int, **content: object) -> None:
        """SummaryWriter's own thread would die of a full disk."""
        event = Event(wall_time=time.time(), step=step, **content)
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self._unwritten[self._events] += record.getvalue()

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(sys.exception() is not None))


def _cut_lines(path: Path, step: int) -> None:
    """Also a last line that a kill has torn."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        end = 0
        for line in file:
            found = re.match(rb'\{"step": ([0-9]+)', line)
            if not line.endswith(b"\n") or (found and int(found[1]) > step):
                break
            end += len(line)
        file.truncate(end)


def _cut_events(path: Path, step: int) -> None:
    """TensorBoard's own purge marker would leave the old points for any other reader."""
    with path.open("r+b") as file:
        end = 0
        # A record is its length and a checksum, then the event and a checksum.
        with suppress(DecodeError, struct.error):
            while (
                size := struct.unpack("<Q4x", file.read(12))[0]
            ) + end + 16 <= path.stat().st_size:
                if Event.FromString(file.read(size + 4)[:size]).step > step:
                    break
                end += 16 + size
        file.truncate(end)


def as_code_block(text: str) -> str:
    """TensorBoard renders Markdown. A fence longer than any in the text keeps it as text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"
