"""`megarl verl`: trains from the keys of a verl command."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.cli.arguments import Nproc, Ray
from megarl.cluster.launch import rank_count
from megarl.errors import InputError
from megarl.monitor.console import say, warn

if TYPE_CHECKING:
    from megarl.config.dialects import Translation

Keys = Annotated[
    list[str],
    typer.Argument(metavar="KEY=VALUE...", help="The old command's keys, and any of megarl's."),
]
Quiet = Annotated[bool, typer.Option("--quiet", hidden=True)]  # for the ranks that it starts


def verl(keys: Keys, nproc: Nproc = None, ray: Ray = None, quiet: Quiet = False) -> None:
    """Train from verl's keys: this replaces `python -m verl.trainer.main_ppo`."""
    train_dialect("verl", keys, nproc, ray, quiet)


def train_dialect(
    dialect: str, keys: list[str], nproc: int | None, ray: str | None, quiet: bool
) -> None:
    """Translates verl's or AReaL's keys, and trains."""
    from megarl.cli.train import start
    from megarl.config.dialects import translate_arguments

    launched = "WORLD_SIZE" in os.environ
    ranks = rank_count(nproc) if launched or nproc else None
    translation = translate_arguments(dialect, keys, ranks)
    if not quiet and os.environ.get("RANK", "0") == "0":
        _announce(translation, ranks)
    config = translation.config()
    if not ranks and ray is None and translation.gpus.nodes > 1:
        raise InputError(_needs_launcher(translation))
    ranks_to_start = None if launched else ranks or translation.gpus.trainers
    start(config, ranks_to_start, [dialect, "--quiet", *keys], ray)


def _announce(translation: "Translation", ranks: int | None) -> None:
    say(f"{translation.summary}; `megarl translate` lists them")
    for trap in translation.traps:
        warn(trap)
    trainers = translation.gpus.trainers
    if ranks and ranks != trainers:
        message = f"The command has {trainers} trainer GPU(s), but {ranks} rank(s) will train."
        if translation.engine_gpus:
            message += f" The engines take {translation.engine_gpus} GPU(s) beside those."
        warn(message)


def _needs_launcher(translation: "Translation") -> str:
    """The error for a command of several nodes that was started on one."""
    nodes = translation.gpus.nodes
    message = (
        f"the command spans {nodes} nodes. Add --ray auto on a Ray cluster, or train on "
        "this machine with --nproc"
    )
    if translation.engine_gpus:
        return f"{message} and a smaller rollout.gpus."
    torchrun = f"torchrun --nnodes {nodes} ... -m megarl {translation.dialect}"
    return f"{message}, or start `{torchrun}` on each node."
