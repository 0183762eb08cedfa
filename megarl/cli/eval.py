import json

import typer

from megarl.cli.arguments import AsJson, Nproc, Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.load import load_config
from megarl.config.schema import Parallel
from megarl.errors import InputError
from megarl.monitor.console import say, validation_lines


def eval(
    recipe: Recipe, overrides: Overrides = None, nproc: Nproc = None, as_json: AsJson = False
) -> None:
    """Measure avg@k and pass@k of model.path on data.val, as validation does in training."""
    config = load_config(recipe, overrides or [])
    if not config.data.val:
        raise InputError("data.val is empty. Name the prompts: data.val=test.jsonl")
    from megarl.job import prepare

    job = prepare(config.replace(parallel=Parallel().model_dump()), rank_count(nproc), train=False)
    if nproc and nproc > 1:
        arguments = ["eval", recipe, *(overrides or []), *["--json"] * as_json]
        raise typer.Exit(run_ranks(nproc, ["-m", "megarl", *arguments]))

    result = reserve_stdout()
    from megarl.cluster.world import join_world
    from megarl.evaluate import evaluate
    from megarl.runtime import resolve

    with join_world() as world:
        config, backend, _ = resolve(job, world, train=False)
        metrics = evaluate(job, config, backend, world)
        if world.rank == 0:
            say(json.dumps(metrics) if as_json else "\n".join(validation_lines(metrics)), result)
