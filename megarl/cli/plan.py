"""`megarl plan`: chooses a layout and memory settings for given hardware."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.checkpoint.as_model import checkpoint_model, newest_checkpoint
from megarl.cli.arguments import AsJson, Overrides
from megarl.config.load import load_config
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.monitor.console import say

if TYPE_CHECKING:
    from megarl.memory.hardware import Hardware

_LAYOUT_KEYS = (
    "rollout.tp",
    *(f"parallel.{axis}" for axis in ("tp", "pp", "vpp", "cp", "ep", "etp")),
)


def plan(
    recipe: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A recipe, or a verl or AReaL script.")
    ],
    gpus: Annotated[int, typer.Option(min=1, help="GPUs in all: trainers and engines.")],
    gpu_memory: Annotated[float, typer.Option(min=1, metavar="GIB", help="Of one GPU.")],
    overrides: Overrides = None,
    host_memory: Annotated[
        float | None, typer.Option(min=1, metavar="GIB", help="Of one node. Default: enough.")
    ] = None,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="TP stays within a node.")] = 8,
    gpu: Annotated[
        str | None,
        typer.Option(help="The card, for time estimates. Default: H100 or A100, by --gpu-memory."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Choose the fastest layout and settings that fit, and show their memory. Needs no GPU."""
    from megarl.memory import advice, report
    from megarl.memory.placement import placements
    from megarl.memory.workload import read_workload

    hardware = _hardware(gpus, gpu_memory, host_memory, gpus_per_node, gpu)
    config = _load(recipe, overrides or [], hardware.local)
    if gpu and config.has_fp8 and not hardware.card.fp8:
        key = "model.fp8" if config.model.fp8 else "rollout.fp8"
        raise InputError(
            f"{key} needs a GPU with FP8, and an {hardware.card.name} has none. Remove it."
        )
    work = read_workload(_with_model_folder(config))
    fixed = _fixed_axes(config)
    plans = placements(work, hardware, fixed)
    best = plans[0]

    if best.fits:
        ranks = f" on {best.setup.layout.ranks} trainer rank(s)" if best.setup.split else ""
        verdict = f"It fits{ranks}, with:\n  {report.overrides(report.settings(best))}"
        if len(plans) > 1:
            verdict = f"{report.comparison(plans)}\n{verdict}"
    else:
        verdict = f"Nothing fits; the leanest setting is above. {advice.refusal(best, fixed)}"
    if as_json:
        choices = {"placements": report.placements_json(plans), "verdict": verdict}
        say(json.dumps(report.as_json(best) | choices))
    else:
        say(f"{report.as_text(best)}\n\n{verdict}")
    raise typer.Exit(0 if best.fits else 1)


def _hardware(
    gpus: int, gpu_gib: float, host_gib: float | None, gpus_per_node: int, card_name: str | None
) -> "Hardware":
    """The hardware that the options describe, once they are checked."""
    from megarl.memory.hardware import CARDS, GIB, USABLE, Hardware, find_card, usual_card

    if not math.isfinite(gpu_gib + (host_gib or 0)):
        raise InputError("--gpu-memory and --host-memory take a number of GiB, such as 80.")
    card = find_card(card_name) if card_name else usual_card(gpu_gib * GIB)
    if card is None:
        names = ", ".join(known.name for known in CARDS)
        raise InputError(f"--gpu {card_name} is unknown. Take the nearest of {names}.")
    if gpus > gpus_per_node and gpus % gpus_per_node:
        raise InputError(f"{gpus} GPUs don't fill nodes of {gpus_per_node}. Set --gpus-per-node.")
    host_bytes = host_gib * GIB if host_gib else None
    return Hardware(gpus, gpu_gib * GIB * USABLE, card, gpus_per_node, host_bytes)


def _fixed_axes(config: Config) -> dict[str, Any]:
    """The parallel sizes that the user set, which the plan must keep."""
    fixed = {axis: getattr(config.parallel, axis) for axis in config.parallel.model_fields_set}
    if "tp" in config.rollout.model_fields_set:
        fixed["engine_tp"] = config.rollout.tp
    return fixed


def _with_model_folder(config: Config) -> Config:
    """The config with a model's folder in `model.path`, if that names a run's directory."""
    checkpoint = newest_checkpoint(config.model.path)
    if not checkpoint:
        return config
    return config.replace(model={"path": str(checkpoint_model(checkpoint, weights=False))})


def _load(recipe: str, overrides: list[str], gpus: int) -> Config:
    """Loads a recipe, or translates a script as if it ran on a node with `gpus` GPUs."""
    path = Path(recipe)
    if path.suffix in (".yaml", ".yml", ".json") or not path.is_file():
        return load_config(recipe, overrides)
    from megarl.config.dialects import translate_file

    # Scripts count their GPUs by this.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    translation = translate_file(path, environment, overrides)
    # The recipe spells out the peer's defaults, which are no choice of the user's.
    for target in _LAYOUT_KEYS:
        if target not in translation.stated:
            section, name = target.split(".")
            translation.recipe.get(section, {}).pop(name, None)
    return translation.config()
