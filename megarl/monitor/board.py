"""TensorBoard's events as bytes. Its own writer has a thread that would die of a full disk."""

import io
import re
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from megarl.monitor.console import printable

_BUCKETS = 32
_LARGEST = float(np.finfo(np.float32).max)  # that a chart can show
_HEADER = struct.Struct("<Q4x")  # a record's length and a checksum; the event and another follow
_CHECKSUM_BYTES = 4


def file_header() -> bytes:
    return _record(0, file_version="brain.Event:2")


def scalars(step: int, metrics: Mapping[str, float]) -> bytes:
    values = [Summary.Value(tag=printable(tag), simple_value=x) for tag, x in metrics.items()]
    return _record(step, summary=Summary(value=values))


def histogram(step: int, tag: str, values: NDArray[np.float64]) -> bytes:
    """A histogram of the finite values.

    Values that differ only by rounding get fewer buckets, where `np.histogram` would refuse them.
    """
    values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
    if not values.size:
        return b""
    limits = np.unique(np.linspace(values.min(), values.max(), _BUCKETS + 1)[1:])
    counts = np.diff(np.sort(values).searchsorted(limits, "right"), prepend=0)
    chart = HistogramProto(
        min=values.min(),
        max=values.max(),
        num=values.size,
        sum=values.sum(),
        sum_squares=values @ values,
        bucket_limit=limits.tolist(),
        bucket=counts.tolist(),
    )
    return _record(step, summary=Summary(value=[Summary.Value(tag=tag, histo=chart)]))


def texts(step: int, tag: str, items: Sequence[str]) -> bytes:
    text = "\n\n---\n\n".join(map(as_code_block, items))
    return _record(step, summary=summary.text(tag, text))


def as_code_block(text: str) -> str:
    """The text in a fence longer than any that it holds, since TensorBoard renders Markdown."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(longest_run + 1, 3)
    return f"{fence}\n{printable(text)}\n{fence}"


def cut_after(path: Path, step: int) -> None:
    """Truncates an event file after a step. Not all readers heed TensorBoard's purge marker."""
    length = path.stat().st_size
    end = 0
    with path.open("r+b") as file:
        with suppress(DecodeError, struct.error):
            while True:
                (size,) = _HEADER.unpack(file.read(_HEADER.size))
                record_end = end + _HEADER.size + size + _CHECKSUM_BYTES
                if record_end > length or Event.FromString(file.read(size)).step > step:
                    break
                end = file.seek(record_end)
        file.truncate(end)


def _record(step: int, **content: object) -> bytes:
    event = Event(wall_time=time.time(), step=step, **content)
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()
