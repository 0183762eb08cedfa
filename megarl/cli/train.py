import shlex
from contextlib import closing

import typer

from megarl.cli.arguments import Nproc, Overrides, Recipe
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.load import load_config
from megarl.monitor.console import warn


def train(recipe: Recipe, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Train a model. Also runs as `torchrun ... -m megarl train`."""
    config = load_config(recipe, overrides or [])
    from megarl.job import prepare

    job = prepare(config, rank_count(nproc))
    if nproc and nproc > 1:
        raise typer.Exit(run_ranks(nproc, ["-m", "megarl", "train", recipe, *(overrides or [])]))

    from megarl.cluster.world import join_world
    from megarl.monitor.monitor import Monitor
    from megarl.runtime import resolve

    with join_world() as world:
        config, backend = resolve(job, world)

        from megarl import loop
        from megarl.cluster.groups import form_groups
        from megarl.trainer import Trainer

        with (
            closing(Monitor(job, config, world)) as monitor,
            form_groups(world, job.layout) as groups,
        ):
            monitor.say(f"{config.model.path}: {job.steps} steps, into {job.run_dir}")
            for note in job.notes if world.rank == 0 else ():
                warn(note)
            loop.train(Trainer(job, config, backend, groups, monitor))
            monitor.say(
                f"done; see the curves with: tensorboard --logdir {shlex.quote(str(job.run_dir))}"
            )
