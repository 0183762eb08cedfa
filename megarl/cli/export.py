from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megarl import commands

Dtype = StrEnum("Dtype", ["bfloat16", "float16", "float32"])


def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's directory, or one checkpoint.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    best: Annotated[
        bool, typer.Option("--best", help="The best by validation, instead of the newest.")
    ] = False,
    dtype: Annotated[Dtype | None, typer.Option(help="By default, what it trained in.")] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Only a LoRA run's adapters, as a PEFT folder.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A LoRA run's base model, if it has moved.")
    ] = None,
) -> None:
    """Write a run's newest checkpoint as a Hugging Face folder."""
    commands.export(run_dir, out_dir, best, dtype.value if dtype else None, adapter, base)
