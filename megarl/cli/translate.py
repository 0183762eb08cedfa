import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megarl.monitor.console import printable, say, warn


def translate(
    file: Annotated[Path, typer.Argument(help="A shell script, or a list of KEY=VALUE.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Keys that override the file's."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not YAML.")] = False,
) -> None:
    """Print a verl or AReaL script as a recipe, with a verdict for each key, and run nothing."""
    from megarl.config.dialects import translate_file

    result = translate_file(file, os.environ, overrides or [])
    if as_json:
        keys = [asdict(verdict) for verdict in result.verdicts]
        fields = {"config": result.recipe, "keys": keys, "traps": result.traps}
        say(json.dumps(fields | {"gpus": asdict(result.gpus)}, indent=1))
    else:
        engines = f", and {result.engine_gpus} GPU(s) for engines" * bool(result.engine_gpus)
        notes = [
            f"{result.summary}. It had {result.gpus.trainers} trainer rank(s){engines}.",
            *(f"{v.verdict:8}{v.key}: {v.note}" for v in result.verdicts),
            *(f"warning {trap}" for trap in result.traps),
        ]
        comments = "".join(f"# {line}\n" for note in notes for line in printable(note).splitlines())
        say(comments + result.as_yaml().rstrip())
    if as_json or not sys.stdout.isatty():  # or nobody would see them
        for trap in result.traps:
            warn(trap)
    for verdict in result.refused:
        say(f"refused: {verdict.key}: {verdict.note}", sys.stderr)
    raise typer.Exit(1 if result.refused else 0)
