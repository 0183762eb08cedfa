import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from megarl.checkpoint.folder import choose, holds_checkpoints
from megarl.cli.arguments import AsJson, Nproc, Overrides, Recipe
from megarl.cli.output import reserve_stdout
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.load import load_config
from megarl.config.schema import Config, Parallel
from megarl.errors import InputError, check_writable
from megarl.monitor.console import say, validation_lines, warn


def eval(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Nproc = None,
    as_json: AsJson = False,
    samples: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every response and its scores here, as JSONL."),
    ] = None,
) -> None:
    """Measure avg@k and pass@k on data.val. model.path may be a model, a run or a checkpoint."""
    config = load_config(recipe, overrides or [])
    if not config.data.val:
        raise InputError("data.val is empty. Name the prompts: data.val=test.jsonl")
    arguments = ["eval", recipe, *(overrides or []), *["--json"] * as_json]
    if samples:
        samples = Path(os.path.abspath(os.path.expanduser(samples)))
        check_writable(samples.parent, "--samples")
        if samples.exists():
            raise InputError(f"--samples: {samples} exists. Name a new file.")
        arguments.append(f"--samples={samples}")
    if not holds_checkpoints(path := Path(os.path.expanduser(config.model.path))):
        return _evaluate(config, arguments, nproc, as_json, samples)
    checkpoint, damage = choose(path)
    for fact in damage:
        warn(f"{fact}; passed over")
    say(f"evaluating {checkpoint.path}", sys.stderr)
    from megarl.checkpoint.export import export

    with tempfile.TemporaryDirectory(prefix="megarl-eval-") as scratch:
        export(checkpoint, folder := Path(scratch) / "model")
        config = config.replace(model={"path": str(folder)})
        _evaluate(config, [*arguments, f"model.path={folder}"], nproc, as_json, samples)


def _evaluate(
    config: Config, arguments: list[str], nproc: int | None, as_json: bool, samples: Path | None
) -> None:
    from megarl.job import prepare

    config = config.colocated(ranks := rank_count(nproc))
    job = prepare(config.replace(parallel=Parallel().model_dump()), ranks, train=False)
    if nproc and nproc > 1:
        raise typer.Exit(run_ranks(nproc, ["-m", "megarl", *arguments]))

    if config.eval.keep_samples and not samples:
        samples = job.run_dir / time.strftime("validation/eval_%Y%m%d-%H%M%S.jsonl")
    result = reserve_stdout()
    from megarl.cluster.world import join_world
    from megarl.evaluation import evaluate
    from megarl.runtime import resolve

    with join_world() as world:
        config, backend, _ = resolve(job, world, train=False)
        metrics = evaluate(job, config, backend, world, samples)
        if world.rank == 0:
            say(json.dumps(metrics) if as_json else "\n".join(validation_lines(metrics)), result)
            if samples and samples.exists():
                say(f"the samples are in {samples}", sys.stderr)
