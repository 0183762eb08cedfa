import os
from typing import Annotated

import typer

from megarl.cli.arguments import Nproc, Ray
from megarl.cluster.launch import rank_count
from megarl.errors import InputError
from megarl.monitor.console import say, warn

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
    from megarl.cli.train import start
    from megarl.config.dialects import translate_arguments

    launched = "WORLD_SIZE" in os.environ
    ranks = rank_count(nproc) if launched or nproc else None
    result = translate_arguments(dialect, keys, ranks)
    gpus = result.gpus
    engines = result.engine_gpus
    if not quiet and os.environ.get("RANK", "0") == "0":
        say(f"{result.summary}; `megarl translate` lists them")
        for trap in result.traps:
            warn(trap)
        if ranks and ranks != gpus.trainers:
            warn(
                f"The command has {gpus.trainers} trainer GPU(s), but {ranks} rank(s) will train."
                + f" The engines take {engines} GPU(s) beside those." * bool(engines)
            )
    config = result.config()
    if not ranks and ray is None and gpus.nodes > 1:
        torchrun = f"torchrun --nnodes {gpus.nodes} ... -m megarl {dialect}"
        other = "and a smaller rollout.gpus" if engines else f"or start `{torchrun}` on each node"
        raise InputError(
            f"the command spans {gpus.nodes} nodes. Add --ray auto on a Ray cluster, or train on "
            f"this machine with --nproc{',' * (not engines)} {other}."
        )
    start(config, None if launched else ranks or gpus.trainers, [dialect, "--quiet", *keys], ray)
