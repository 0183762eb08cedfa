"""`megarl translate`: prints a verl or AReaL script as a recipe."""

import json
import os
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.errors import InputError
from megarl.monitor.console import printable, say, warn

if TYPE_CHECKING:
    from megarl.config.dialects import Translation

_MODELS = ("model.path", "critic.path", "teacher.path")
_GPUS_PER_NODE = 8  # on the usual node, which a command for fewer may share with its engines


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

    translation = _with_models_checked(translate_file(file, os.environ, overrides or []))
    command = _command(translation, f"{file.stem}.yaml")
    translation = _with_layout_advice(translation, file)
    show = _as_json if as_json else _as_commented_yaml
    say(show(translation, command))
    if as_json or not sys.stdout.isatty():  # or nobody would see them
        for trap in translation.traps:
            warn(trap)
    for verdict in translation.refused:
        say(f"refused: {verdict.key}: {verdict.note}", sys.stderr)
    raise typer.Exit(1 if translation.refused else 0)


def _with_models_checked(translation: "Translation") -> "Translation":
    """Refuses each model whose config.json is on this machine, and that megarl can't run."""
    from megarl.config.load import flatten
    from megarl.models.folder import local_config
    from megarl.models.spec import read_spec

    max_tokens = 1 if translation.refused else _sequence_limit(translation)
    for setting, path in flatten(translation.recipe).items():
        is_model = setting in _MODELS or setting.startswith("teacher.by_source.")
        folder = local_config(path) if is_model and isinstance(path, str) else None
        try:
            if folder:
                read_spec(folder, max_tokens)
        except InputError as error:
            translation = translation.refusing(setting, str(error).removesuffix("."))
    return translation


def _with_layout_advice(translation: "Translation", file: Path) -> "Translation":
    """Warns that a command which counts on FSDP's sharding may need a layout here."""
    gpus = translation.gpus
    is_laid_out = "parallel.tp" in translation.stated or "parallel.pp" in translation.stated
    if is_laid_out or gpus.trainers == 1:
        return translation
    total = gpus.trainers + translation.engine_gpus
    advice = (
        "No TP or PP size is given, and unlike FSDP, data-parallel ranks each hold the weights. "
        f"For a layout that fits a large model, run: megarl plan {shlex.quote(str(file))} "
        f"--gpus {total} --gpu-memory GIB"
    )
    return replace(translation, traps=[*translation.traps, advice])


def _sequence_limit(translation: "Translation") -> int:
    return (
        translation.config().max_sequence_tokens
        if "path" in translation.recipe.get("model", {})
        else 1
    )


def _command(translation: "Translation", recipe: str) -> str:
    """The command that runs the recipe on the script's nodes and GPUs."""
    gpus = translation.gpus
    train = f"train {shlex.quote(recipe)}"
    fits_a_node = gpus.trainers + translation.engine_gpus <= max(gpus.per_node, _GPUS_PER_NODE)
    if gpus.nodes == 1 and fits_a_node:
        return f"megarl {train} --nproc {gpus.trainers}"
    if translation.engine_gpus:
        return f"megarl {train} --nproc {gpus.trainers} --ray auto"
    return (
        f"torchrun --nnodes {gpus.nodes} --nproc-per-node {gpus.per_node} --node-rank $NODE_RANK "
        f"--master-addr $MASTER_ADDR -m megarl {train}"
    )


def _as_json(translation: "Translation", command: str) -> str:
    fields = {
        "config": translation.recipe,
        "keys": [asdict(verdict) for verdict in translation.verdicts],
        "traps": translation.traps,
        "gpus": asdict(translation.gpus),
        "command": command,
    }
    return json.dumps(fields, indent=1)


def _as_commented_yaml(translation: "Translation", command: str) -> str:
    """The recipe, under comments with the verdicts and warnings."""
    gpus = f"{translation.gpus.trainers} trainer rank(s)"
    if translation.engine_gpus:
        gpus += f", and {translation.engine_gpus} GPU(s) for engines"
    where = " on each node" if command.startswith("torchrun") else ""
    notes = [f"{translation.summary}. It had {gpus}.", f"Save this, and run{where}: {command}"]
    notes += [f"{item.verdict:8}{item.key}: {item.note}" for item in translation.verdicts]
    notes += [f"warning {trap}" for trap in translation.traps]
    comments = [f"# {line}\n" for note in notes for line in printable(note).splitlines()]
    return "".join(comments) + translation.as_yaml().rstrip()
