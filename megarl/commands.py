"""Training, evaluation and export, as both the command line and the Python API start them.

With `nproc` above 1, a function checks its input, runs `python COMMAND` as each rank, and ends the
process with their status. torch is imported only once the input has been checked.
"""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megarl.checkpoint.folder import Checkpoint, choose, holds_checkpoints
from megarl.cluster.launch import rank_count, run_ranks
from megarl.config.schema import Config, Parallel
from megarl.errors import InputError, check_writable
from megarl.monitor.console import say, warn

EXPORT_DTYPES = ("bfloat16", "float16", "float32")


def set_up_process() -> None:
    # vLLM sets this too, but after Megatron has started 0.6 GiB of idle compiler processes.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def starts_ranks(nproc: int | None) -> bool:
    return nproc is not None and nproc > 1


def train(
    config: Config, nproc: int | None, command: list[str], callbacks: Sequence[object] = ()
) -> Path:
    """Trains, and returns the run directory. `callbacks` follow those of `run.callbacks`."""
    from megarl.preparation import prepare

    ranks = rank_count(nproc)
    job = prepare(config, ranks)
    if starts_ranks(nproc):
        sys.exit(run_ranks(ranks, command, {"MEGARL_RUN_DIR": str(job.run_dir)}))

    from megarl.runtime import run

    return run(replace(job, callbacks=[*job.callbacks, *callbacks]))


def evaluate(
    config: Config, nproc: int | None, command: list[str], samples: Path | None
) -> dict[str, float]:
    """Validates a model, a run or a checkpoint once, and returns the metrics."""
    if not config.data.val:
        raise InputError("data.val is empty. Name the prompts: data.val=test.jsonl")
    path = Path(os.path.expanduser(config.model.path))
    if not holds_checkpoints(path):
        return _evaluate_model(config, nproc, command, samples)
    checkpoint = _choose(path, best=False)
    say(f"evaluating {checkpoint.path}", sys.stderr)
    from megarl.checkpoint.export import export

    with tempfile.TemporaryDirectory(prefix="megarl-eval-") as scratch:
        folder = Path(scratch) / "model"
        export(checkpoint, folder)
        # The export holds any adapters that the run started from.
        config = config.replace(model={"path": str(folder), "lora": {"path": None}})
        command = [*command, f"model.path={folder}", "model.lora.path=null"]
        return _evaluate_model(config, nproc, command, samples)


def samples_file(path: Path, label: str) -> Path:
    """The absolute path of a new file for an evaluation's samples."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    check_writable(path.parent, label)
    if path.exists():
        raise InputError(f"{label}: {path} exists. Name a new file.")
    return path


def _evaluate_model(
    config: Config, nproc: int | None, command: list[str], samples: Path | None
) -> dict[str, float]:
    from megarl.preparation import prepare
    from megarl.teaching import check_evaluation

    ranks = rank_count(nproc)
    config = config.colocated(ranks).replace(parallel=Parallel().model_dump())
    job = prepare(config, ranks, train=False)
    if not (samples or config.eval.keep_samples):
        check_evaluation(job)
    if starts_ranks(nproc):
        sys.exit(run_ranks(ranks, command))
    if config.eval.keep_samples and not samples:
        samples = job.run_dir / time.strftime("validation/eval_%Y%m%d-%H%M%S.jsonl")

    from megarl import evaluation
    from megarl.cluster.world import join_world
    from megarl.runtime import resolve

    with join_world() as world:
        config, backend, _ = resolve(job, world, train=False)
        metrics = evaluation.evaluate(job, config, backend, world, samples)
        if world.rank == 0 and samples and samples.exists():
            say(f"the samples are in {samples}", sys.stderr)
    return metrics


def export(
    run_dir: Path, out_dir: Path, best: bool, dtype: str | None, adapter: bool, base: str | None
) -> Path:
    """Writes a checkpoint as a Hugging Face or a PEFT folder, and returns its absolute path."""
    target = Path(os.path.realpath(os.path.expanduser(out_dir)))
    _check_export_target(target)
    checkpoint = _choose(Path(os.path.expanduser(run_dir)), best)
    from megarl.checkpoint.export import export, export_adapters

    dtype, size = (export_adapters if adapter else export)(checkpoint, target, dtype, base)
    score = "" if checkpoint.score is None else f" (validation score {checkpoint.score:.4g})"
    say(f"step {checkpoint.step}{score} is in {target}: {size / 2**20:,.1f} MiB of {dtype}")
    return target


def _check_export_target(target: Path) -> None:
    check_writable(target.parent, "OUT_DIR")
    is_empty = target.is_dir() and os.access(target, os.R_OK) and not os.listdir(target)
    if target.exists() and not is_empty:
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    if target.is_mount() or target == Path.cwd():
        raise InputError(
            f"The export would replace {target}. Name a folder in it: {target / 'model'}"
        )


def _choose(path: Path, best: bool) -> Checkpoint:
    checkpoint, damage = choose(path, best)
    for fact in damage:
        warn(f"{fact}; passed over")
    return checkpoint
