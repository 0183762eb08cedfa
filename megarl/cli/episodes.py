"""`megarl episodes`: a few episodes, printed, for trying an environment or a tool."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.cli.arguments import Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.config.load import load_config
from megarl.config.schema import Config, Eval, Parallel
from megarl.errors import InputError
from megarl.monitor.console import say

if TYPE_CHECKING:
    from megarl.data.sample import Sample
    from megarl.job import Job


def episodes(
    recipe: Recipe,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(min=1, help="Play this many of the first rows.")] = 3,
) -> None:
    """Play a few rows of data.train as training would, and print them. Nothing is trained."""
    config = _as_validation(load_config(recipe, overrides or []))
    from megarl.preparation import prepare

    job = prepare(config, ranks=1, train=False)
    job = replace(job, val=[job.val[i] for i in range(min(count, len(job.val)))])
    stdout = reserve_stdout()
    from megarl import evaluation
    from megarl.cluster.world import join_world
    from megarl.runtime import resolve

    with join_world() as world:
        config, backend, _ = resolve(job, world, train=False)
        _, validation = evaluation.validate(job, config, backend, world)
    for sample in validation.held:
        say("\n".join(_describe(sample, job)), stdout)
    if any(sample.failed for sample in validation.held):
        raise typer.Exit(1)


def _as_validation(config: Config) -> Config:
    """A validation on one rank that samples as training does, and that no failure stops."""
    files = config.data.train or config.data.val
    if not files:
        raise InputError("data.train is empty. Name a prompt file: data.train=prompts.jsonl")
    rollout = config.rollout
    sampling = Eval(temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
    return config.colocated(1).replace(
        data={"val": files},
        eval=sampling.model_dump(),
        parallel=Parallel().model_dump(),
        rollout={"tp": 1, "max_failed_share": 1.0},
        reward={"max_failed_share": 1.0},
    )


def _describe(sample: "Sample", job: "Job") -> Iterator[str]:
    """An episode's lines of output. A margin marks all text, so that none can pass for a label."""
    from megarl.monitor.conversations import passages

    facts = [f"reward {sample.reward:g}"]
    facts += [f"{name} {value:g}" for name, value in sample.extras.items()]
    course = sample.course
    if course:
        facts.append(f"ending {course.ending}")
        facts += [f"{event} {count}" for event, count in course.counts.items() if count]
    yield f"{job.val[sample.key.group].row.where}: {', '.join(facts)}"
    shown = [tuple(passage) for passage in passages(sample, job.tokenizer.decode_prompt)]
    if course and course.error:
        shown.append(("error", course.error.rstrip()))
    for label, text in shown:
        for line in text.split("\n"):
            yield f"{label:>9} | {line}"
    yield ""
