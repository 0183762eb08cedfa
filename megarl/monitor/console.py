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
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.0f}",
    "response_length/clip_ratio": "cut {:.0%}",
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


def printable(text: str) -> str:
    """Control characters, which could drive a terminal, become visible escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def say(text: str, file: TextIO | None = None) -> None:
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
    label = f"step {step:>{len(str(steps))}}/{steps}"
    shown = metrics.keys() - ({"staleness/mean"} if not metrics.get("staleness/mean") else set())
    cells = [form.format(metrics[tag]) for tag, form in _COLUMNS.items() if tag in shown]
    lines = ["  ".join(cells), *(f"validation on {line}" for line in validation_lines(metrics))]
    if "val/loss" in metrics:
        lines.append(f"held-out loss {metrics['val/loss']:.4f}")
    return [f"{label}  {line}" for line in lines if line]


def validation_lines(metrics: dict[str, float]) -> list[str]:
    """One for each data source."""
    cells: dict[str, list[str]] = {}
    for tag, value in metrics.items():
        if match := re.fullmatch(r"val-\w+/((.*)/([^/]+)/(mean|pass)@(\d+))", tag):
            figure, source, name, kind, k = match.groups()
            error = metrics.get(f"val-aux/{figure}/stderr")
            label = f"pass@{k}" if kind == "pass" else name
            label += f" avg@{k}" * (kind == "mean" and k != "1" and "val-core" in tag)
            spread = "" if error is None else f" ± {error:.3f}"
            cells.setdefault(source, []).append(f"{label} {value:.3f}{spread}")
    return ["  ".join([f"{source}:", *row]) for source, row in cells.items()]


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    if sys.stdout.isatty():
        columns = [*rich.progress.Progress.get_default_columns()[:2]]
        columns += [rich.progress.MofNCompleteColumn(), rich.progress.TimeElapsedColumn()]
        with rich.progress.Progress(*columns, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(label, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, shown = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= PLAIN_PROGRESS_SECONDS:
            say(f"  {label}: {done}/{total}")
            shown = time.monotonic()

    yield advance
