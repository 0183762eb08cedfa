import typer

from megarl.cli.arguments import Nproc, Overrides, Recipe
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.load import load_config
from megarl.config.schema import Config


def train(recipe: Recipe, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Train a model. Also runs as `torchrun ... -m megarl train`."""
    start(load_config(recipe, overrides or []), nproc, ["train", recipe, *(overrides or [])])


def start(config: Config, nproc: int | None, argv: list[str]) -> None:
    """`argv` is the command that gives each of `nproc` new ranks the same config."""
    from megarl.job import prepare

    job = prepare(config, rank_count(nproc))
    if nproc and nproc > 1:
        raise typer.Exit(run_ranks(nproc, ["-m", "megarl", *argv]))

    from megarl.loop import run

    run(job)
