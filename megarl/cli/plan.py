import json
import math
import os
from pathlib import Path
from typing import Annotated

import typer

from megarl.checkpoint.as_model import checkpoint_model, newest_checkpoint
from megarl.cli.arguments import AsJson, Overrides
from megarl.config.load import load_config
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.monitor.console import say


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
    from megarl.memory.hardware import CARDS, GIB, USABLE, Hardware, find_card, usual_card
    from megarl.memory.placement import placements
    from megarl.memory.workload import read_workload

    if not math.isfinite(gpu_memory + (host_memory or 0)):
        raise InputError("--gpu-memory and --host-memory take a number of GiB, such as 80.")
    card = find_card(gpu) if gpu else usual_card(gpu_memory * GIB)
    if card is None:
        raise InputError(
            f"--gpu {gpu} is unknown. Take the nearest of {', '.join(c.name for c in CARDS)}."
        )
    if gpus > gpus_per_node and gpus % gpus_per_node:
        raise InputError(f"{gpus} GPUs don't fill nodes of {gpus_per_node}. Set --gpus-per-node.")
    hardware = Hardware(
        gpus, gpu_memory * GIB * USABLE, card, gpus_per_node, host_memory and host_memory * GIB
    )
    config = _load(recipe, overrides or [], hardware.local)
    work = read_workload(_with_model_folder(config))
    fixed = {axis: getattr(config.parallel, axis) for axis in config.parallel.model_fields_set}
    fixed |= {"engine_tp": config.rollout.tp} if "tp" in config.rollout.model_fields_set else {}

    found, *others = plans = placements(work, hardware, fixed)
    ranks = f" on {found.setup.layout.ranks} trainer rank(s)" * found.setup.split
    verdict = f"It fits{ranks}, with:\n  {report.overrides(report.settings(found))}"
    if others:
        verdict = f"{report.comparison(plans)}\n{verdict}"
    if not found.fits:
        verdict = f"Nothing fits; the leanest setting is above. {advice.refusal(found, fixed)}"
    if as_json:
        say(
            json.dumps(
                report.as_json(found)
                | {"placements": report.placements_json(plans), "verdict": verdict}
            )
        )
    else:
        say(f"{report.as_text(found)}\n\n{verdict}")
    raise typer.Exit(0 if found.fits else 1)


def _with_model_folder(config: Config) -> Config:
    """A run's directory has the model's config.json in its checkpoints."""
    checkpoint = newest_checkpoint(config.model.path)
    if not checkpoint:
        return config
    return config.replace(model={"path": str(checkpoint_model(checkpoint, weights=False))})


def _load(recipe: str, overrides: list[str], gpus: int) -> Config:
    path = Path(recipe)
    if path.suffix in (".yaml", ".yml", ".json") or not path.is_file():
        return load_config(recipe, overrides)
    from megarl.config.dialects import translate_file

    # Scripts count their GPUs by this.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    translation = translate_file(path, environment, overrides)
    # The recipe spells out the peer's defaults, which are no choice of the user's.
    for target in ("rollout.tp", *(f"parallel.{axis}" for axis in ("tp", "pp", "vpp", "cp"))):
        if target not in translation.stated:
            section, name = target.split(".")
            translation.recipe.get(section, {}).pop(name, None)
    return translation.config()
