"""The console: a bar within long phases on a terminal, plain lines anywhere else."""

import errno
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import rich.progress

from megarl.monitor.progress import Advance

PLAIN_PROGRESS_SECONDS = 30.0
_COLUMNS = {
    "train/loss": "loss {:.4f}",
    "teacher/kl_per_token": "teacher kl {:.4f}",
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.0f}",
    "response_length/clip_ratio": "cut {:.0%}",
    "num_turns/mean": "num_turns {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "actor/kl_loss": "kl {:.4f}",
    "actor/reward_kl_penalty": "kl {:.4f}",
    "critic/vf_loss": "value loss {:.4f}",
    "actor/grad_norm": "grad {:.3g}",
    "training/rollout_logprob_gap": "gap {:.4f}",
    "staleness/mean": "stale {:.1f}",
    "perf/response_tokens_per_s": "{:,.0f} tok/s",
    "timing_s/step": "{:.1f} s",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_VALIDATION_TAG = re.compile(r"val-\w+/((.*)/([^/]+)/(mean|pass)@(\d+))")


def printable(text: str) -> str:
    """The text with visible escapes for control characters, which could drive a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


def say(text: str, file: TextIO | None = None) -> None:
    """Prints a line safely: whatever it holds, in any encoding, and on a full disk."""
    encoding = (file or sys.stdout).encoding or "utf-8"
    try:
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=file, flush=True)
    except OSError as error:  # a closed pipe ends a short command; training never sees one
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def step_lines(step: int, steps: int, metrics: dict[str, float]) -> list[str]:
    """The console's lines for a step: its main figures, then any validation."""
    width = len(str(steps))
    label = f"step {step:>{width}}/{steps}"
    shown = set(metrics)
    if not metrics.get("staleness/mean"):
        shown.discard("staleness/mean")
    cells = [form.format(metrics[tag]) for tag, form in _COLUMNS.items() if tag in shown]
    lines = ["  ".join(cells)]
    lines += [f"validation on {line}" for line in validation_lines(metrics)]
    if "val/loss" in metrics:
        lines.append(f"held-out loss {metrics['val/loss']:.4f}")
    if "val/teacher_kl" in metrics:
        lines.append(f"held-out KL to the teacher {metrics['val/teacher_kl']:.4f}")
    return [f"{label}  {line}" for line in lines if line]


def validation_lines(metrics: dict[str, float]) -> list[str]:
    """A line of validation figures for each data source."""
    cells: dict[str, list[str]] = {}
    for tag, value in metrics.items():
        match = _VALIDATION_TAG.fullmatch(tag)
        if not match:
            continue
        figure, source, name, kind, k = match.groups()
        if kind == "pass":
            label = f"pass@{k}"
        elif k != "1" and "val-core" in tag:
            label = f"{name} avg@{k}"
        else:
            label = name
        cell = f"{label} {value:.3f}"
        standard_error = metrics.get(f"val-aux/{figure}/stderr")
        if standard_error is not None:
            cell += f" ± {standard_error:.3f}"
        cells.setdefault(source, []).append(cell)
    return ["  ".join([f"{source}:", *row]) for source, row in cells.items()]


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Shows a phase's progress: as a bar on a terminal, and elsewhere as a line now and then."""
    if not sys.stdout.isatty():
        yield _plain_progress(label, total)
        return
    description, bar_column, *_ = rich.progress.Progress.get_default_columns()
    with rich.progress.Progress(
        description,
        bar_column,
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        transient=True,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def _plain_progress(label: str, total: int) -> Advance:
    done = 0
    last_line_time = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line_time
        done += count
        if time.monotonic() - last_line_time >= PLAIN_PROGRESS_SECONDS:
            say(f"  {label}: {done}/{total}")
            last_line_time = time.monotonic()

    return advance
