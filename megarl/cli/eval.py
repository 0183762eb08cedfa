import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from megarl import commands
from megarl.cli.arguments import AsJson, Nproc, Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.config.load import load_config
from megarl.monitor.console import say, validation_lines


def eval(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Nproc = None,
    as_json: AsJson = False,
    samples: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every response and its scores here, as JSONL."),
    ] = None,
) -> None:
    """Measure avg@k and pass@k on data.val. model.path may be a model, a run or a checkpoint."""
    config = load_config(recipe, overrides or [])
    arguments = ["-m", "megarl", "eval", recipe, *(overrides or [])]
    if as_json:
        arguments.append("--json")
    if samples:
        samples = commands.samples_file(samples, "--samples")
        arguments.append(f"--samples={samples}")
    stdout = sys.stdout if commands.starts_ranks(nproc) else reserve_stdout()
    metrics = commands.evaluate(config, nproc, arguments, samples)
    if os.environ.get("RANK", "0") == "0":
        say(json.dumps(metrics) if as_json else "\n".join(validation_lines(metrics)), stdout)
