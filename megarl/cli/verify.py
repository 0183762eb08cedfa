"""`megarl verify`: compares a layout with plain transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.cli.arguments import AsJson, Nproc, Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.agents import Agents
from megarl.config.load import load_config
from megarl.config.schema import Config
from megarl.monitor.console import say

if TYPE_CHECKING:
    from megarl.job import Job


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

    ranks = rank_count(nproc)
    config = config.colocated(ranks)
    job = prepare(config.replace(rollout={"replay": None}), ranks)
    # The checks sample single responses, and score none.
    job = replace(job, config=job.config.replace(rollout=Agents().model_dump()))
    if nproc and nproc > 1:
        command = ["-m", "megarl", "verify", recipe, *(overrides or [])]
        if as_json:
            command.append("--json")
        if layers:
            command.append(f"--layers={layers}")
        raise typer.Exit(run_ranks(nproc, command))

    stdout = reserve_stdout()
    from megarl.cluster.world import join_world
    from megarl.runtime import running
    from megarl.verify import report, sizing

    with join_world() as world, running(sizing.fit(job, world, layers), world) as trainer:
        from megarl.verify.checks import Verifier

        checks = Verifier(trainer).run()
        if world.rank == 0:
            render = report.as_json if as_json else report.as_table
            say(render(_describe(trainer.config, job, trainer.job), checks), stdout)
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


def _describe(config: Config, whole: "Job", checked: "Job") -> str:
    """The report's title: what was checked, and how much of the whole model that is."""
    size = f"{checked.spec.layers} of {whole.spec.layers} layers"
    if checked.spec.window:
        size += f", a window of {checked.spec.window} for {whole.spec.window}"
    axis = "EP" if config.rollout.expert_parallel else "TP"
    backend = config.model.backend + (" in FP8" if config.model.fp8 else "")
    engine = config.rollout.engine + (" in FP8" if config.rollout.fp8 else "")
    return (
        f"{config.model.path}, {size}, {config.model.dtype}, back end {backend}: "
        f"{whole.layout} into {engine} at {axis}{config.rollout.tp}"
    )
