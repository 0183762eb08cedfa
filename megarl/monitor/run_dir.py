"""The run directory, which rank 0 alone writes."""

import itertools
import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.tensorboard import SummaryWriter

from megarl.config.load import dump_config
from megarl.config.schema import Config
from megarl.monitor.console import printable, say
from megarl.monitor.wandb_log import start_wandb

_OUTPUTS = ("config.yaml", "metrics.jsonl", "tensorboard", "samples", "profile")


class RunDirectory:
    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        if old := [name for name in _OUTPUTS if (path / name).exists()]:
            kept = next(p for n in itertools.count(1) if not (p := path / f"earlier/{n}").exists())
            kept.mkdir(parents=True)
            for name in old:
                (path / name).rename(kept / name)
            say(f"{path} held an earlier run, which is now in {kept}")
        (path / "config.yaml").write_text(dump_config(config), "utf-8")
        self._board = SummaryWriter(str(path / "tensorboard"))
        self._wandb = start_wandb(config, path)

    def scalars(self, step: int, metrics: dict[str, float]) -> None:
        finite = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        for tag, value in metrics.items():
            self._board.add_scalar(tag, value, step)
        self._board.flush()
        if self._wandb:
            self._wandb.log(metrics, step=step)

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        self._board.add_histogram(tag, np.asarray(values, float), step, bins=32)  # type: ignore[arg-type]

    def texts(self, step: int, tag: str, texts: Sequence[str]) -> None:
        self._board.add_text(tag, "\n\n---\n\n".join(map(as_code_block, texts)), step)

    def close(self) -> None:
        self._board.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(sys.exception() is not None))


def as_code_block(text: str) -> str:
    """TensorBoard renders Markdown. A fence longer than any in the text keeps it as text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"
