"""`megarl translate`: prints a verl or AReaL script as a recipe."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.monitor.console import printable, say, warn

if TYPE_CHECKING:
    from megarl.config.dialects import Translation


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

    translation = translate_file(file, os.environ, overrides or [])
    say(_as_json(translation) if as_json else _as_commented_yaml(translation))
    if as_json or not sys.stdout.isatty():  # or nobody would see them
        for trap in translation.traps:
            warn(trap)
    for verdict in translation.refused:
        say(f"refused: {verdict.key}: {verdict.note}", sys.stderr)
    raise typer.Exit(1 if translation.refused else 0)


def _as_json(translation: "Translation") -> str:
    fields = {
        "config": translation.recipe,
        "keys": [asdict(verdict) for verdict in translation.verdicts],
        "traps": translation.traps,
        "gpus": asdict(translation.gpus),
    }
    return json.dumps(fields, indent=1)


def _as_commented_yaml(translation: "Translation") -> str:
    """The recipe, under comments with the verdicts and warnings."""
    gpus = f"{translation.gpus.trainers} trainer rank(s)"
    if translation.engine_gpus:
        gpus += f", and {translation.engine_gpus} GPU(s) for engines"
    notes = [f"{translation.summary}. It had {gpus}."]
    notes += [f"{item.verdict:8}{item.key}: {item.note}" for item in translation.verdicts]
    notes += [f"warning {trap}" for trap in translation.traps]
    comments = [f"# {line}\n" for note in notes for line in printable(note).splitlines()]
    return "".join(comments) + translation.as_yaml().rstrip()
