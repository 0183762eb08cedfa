import os

import typer

from megarl import commands
from megarl.cli.arguments import Nproc, Overrides, Ray, Recipe
from megarl.config.load import load_config
from megarl.config.schema import Config
from megarl.errors import InputError


def train(
    recipe: Recipe, overrides: Overrides = None, nproc: Nproc = None, ray: Ray = None
) -> None:
    """Train a model, or resume the run in run.dir. Also runs as `torchrun ... -m megarl train`."""
    start(load_config(recipe, overrides or []), nproc, ["train", recipe, *(overrides or [])], ray)


def start(config: Config, nproc: int | None, argv: list[str], ray: str | None = None) -> None:
    """`argv` is the command that gives each of `nproc` new ranks the same config."""
    arguments = ["-m", "megarl", *argv]
    if ray is not None:
        raise typer.Exit(_start_on_ray(config, nproc, arguments, ray))
    commands.train(config, nproc, arguments)


def _start_on_ray(config: Config, nproc: int | None, arguments: list[str], address: str) -> int:
    from megarl.cluster.ray_connect import connect

    if "WORLD_SIZE" in os.environ:
        raise InputError("--ray starts ranks itself. Under torchrun, leave it out.")
    with connect(address):
        from megarl.cluster.ray_launch import ranks_on_cluster, run_on_ray

        count, group = ranks_on_cluster(config, nproc)
        from megarl.preparation import prepare

        job = prepare(config, count)
        extra = {"MEGARL_RUN_DIR": str(job.run_dir)}
        return run_on_ray(count, group, arguments, extra, config.rollout)
