import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megarl.checkpoint.folder import choose
from megarl.errors import InputError, check_writable
from megarl.monitor.console import say, warn

Dtype = StrEnum("Dtype", ["bfloat16", "float16", "float32"])


def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's directory, or one checkpoint.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    best: Annotated[
        bool, typer.Option("--best", help="The best by validation, instead of the newest.")
    ] = False,
    dtype: Annotated[Dtype | None, typer.Option(help="By default, what it trained in.")] = None,
) -> None:
    """Write a run's newest checkpoint as a Hugging Face folder."""
    _check_target(out := Path(os.path.realpath(os.path.expanduser(out_dir))))
    checkpoint, damage = choose(Path(os.path.expanduser(run_dir)), best)
    for fact in damage:
        warn(f"{fact}; passed over")
    from megarl.checkpoint.export import export as write

    written, size = write(checkpoint, out, dtype and dtype.value)
    score = "" if checkpoint.score is None else f" (validation score {checkpoint.score:.4g})"
    say(f"step {checkpoint.step}{score} is in {out}: {size / 2**20:,.1f} MiB of {written}")


def _check_target(out: Path) -> None:
    check_writable(out.parent, "OUT_DIR")
    if out.exists() and (not out.is_dir() or not os.access(out, os.R_OK) or os.listdir(out)):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one.")
    if out.is_mount() or out == Path.cwd():
        raise InputError(f"The export would replace {out}. Name a folder in it: {out / 'model'}")
