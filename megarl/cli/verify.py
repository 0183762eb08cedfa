from typing import Annotated

import typer

from megarl.cli.arguments import AsJson, Nproc, Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.load import load_config
from megarl.monitor.console import say


def verify(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Nproc = None,
    layers: Annotated[
        int | None,
        typer.Option(min=1, help="Check only the first layers. Default: as many as fit."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check this layout's log-probs, gradients and weight sync against plain transformers."""
    config = load_config(recipe, overrides or [])
    from megarl.preparation import prepare

    config = config.colocated(ranks := rank_count(nproc))
    job = prepare(config.replace(rollout={"replay": None}), ranks)
    if nproc and nproc > 1:
        flags = [*["--json"] * as_json, *([f"--layers={layers}"] if layers else [])]
        raise typer.Exit(
            run_ranks(nproc, ["-m", "megarl", "verify", recipe, *(overrides or []), *flags])
        )

    result = reserve_stdout()
    from megarl.cluster.world import join_world
    from megarl.runtime import running
    from megarl.verify import report, sizing

    with join_world() as world, running(sizing.fit(job, world, layers), world) as trainer:
        from megarl.verify.checks import Verifier

        checks, config = Verifier(trainer).run(), trainer.config
        checked = trainer.job.spec
        size = f"{checked.layers} of {job.spec.layers} layers"
        if checked.window:
            size += f", a window of {checked.window} for {job.spec.window}"
        setup = (
            f"{config.model.path}, {size}, "
            f"{config.model.dtype}, back end {config.model.backend}: "
            f"{job.layout} into {config.rollout.engine} at TP{config.rollout.tp}"
        )
        if world.rank == 0:
            say((report.as_json if as_json else report.as_table)(setup, checks), result)
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)
