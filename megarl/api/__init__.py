"""The Python API: `megarl.train`, `megarl.evaluate` and `megarl.export`."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl import commands
from megarl.api.call import Call
from megarl.errors import InputError

PathLike = str | os.PathLike[str]
Recipe = PathLike | Mapping[str, Any]
Rows = Iterable[Mapping[str, Any]]
Function = Callable[..., Any] | str
Environment = Function | tuple[str, Function]
Reward = Function | list[Function | tuple[Function, float]]


@dataclass(frozen=True)
class Run:
    """A run that has ended, or that a callback has stopped."""

    dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl


def train(
    config: Recipe,
    *overrides: str,
    reward: Reward | None = None,
    train_data: Rows | None = None,
    val_data: Rows | None = None,
    tools: Sequence[Function] | None = None,
    environment: Environment | Mapping[str, Environment] | None = None,
    agent: Function | None = None,
    callbacks: Sequence[object] = (),
    nproc: int | None = None,
) -> Run:
    """Trains a model, or resumes the run in `run.dir`, as `megarl train` does.

    Ranks are child processes. The reward and the callbacks run there as copies, so what they change
    is not seen here. Ctrl-C saves the last finished step before it is raised.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of sections.
        overrides: Settings that win over those, such as `"optimizer.lr=3e-6"`.
        reward: A function that scores a response, in place of `reward.function`. Or a list of
            them, whose scores are added. An item may be a pair of a function and its weight.
        train_data: A list of rows or a Hugging Face `Dataset`, in place of `data.train`.
        val_data: The same for `data.val`.
        tools: Functions that the model may call, in place of `rollout.tools`.
        environment: A class, or a dict of them, in place of `rollout.environment`. One of TRL's or
            skyrl-gym's is a pair: `("trl", Game)` or `("skyrl", Game)`.
        agent: A function that runs each episode, in place of `rollout.agent`.
        callbacks: Objects with any of `on_start`, `on_samples`, `on_validation`, `on_step` and
            `on_save`. They run on rank 0, and each takes an event from `megarl.events`.
        nproc: The ranks to start, one for each GPU. Under torchrun, this process is one rank.

    Raises:
        InputError: The input is bad. The message names the cause and the fix.
        RunError: The run failed after it had started, or a signal stopped it.
    """
    episodes = {"tools": tools, "environment": environment, "agent": agent}
    with Call("train", nproc) as call:
        call.configure(config, overrides, reward, train_data, val_data, episodes)
        call.add_callbacks(callbacks)
        run_dir = Path(call.run())
    return Run(run_dir, _read_metrics(run_dir))


def evaluate(
    config: Recipe,
    *overrides: str,
    reward: Reward | None = None,
    train_data: Rows | None = None,
    val_data: Rows | None = None,
    tools: Sequence[Function] | None = None,
    environment: Environment | Mapping[str, Environment] | None = None,
    agent: Function | None = None,
    samples: PathLike | None = None,
    nproc: int | None = None,
) -> dict[str, float]:
    """Validates a model, a run or a checkpoint, as `megarl eval` does, and returns the tags.

    The arguments and errors are those of `train`, though `train_data` is not read. `samples` names
    a new file for every response and its scores.
    """
    episodes = {"tools": tools, "environment": environment, "agent": agent}
    with Call("evaluate", nproc) as call:
        call.configure(config, overrides, reward, None, val_data, episodes)
        if samples is not None:
            call.samples = commands.samples_file(_path(samples, "samples"), "samples")
        return dict(call.run())


def export(
    run_dir: PathLike | Run,
    out_dir: PathLike,
    *,
    best: bool = False,
    dtype: str | None = None,
    adapter: bool = False,
    base: PathLike | None = None,
) -> Path:
    """Writes a run's newest checkpoint as a Hugging Face folder, and returns that folder.

    `best` takes the best by validation instead. `dtype` defaults to the one that the run trained
    in. `adapter` writes only a LoRA run's adapters, as a PEFT folder. `base` is such a run's base
    model, if that has moved. The errors are those of `train`.
    """
    if isinstance(run_dir, Run):
        run_dir = run_dir.dir
    if dtype is not None and dtype not in commands.EXPORT_DTYPES:
        choices = ", ".join(map(repr, commands.EXPORT_DTYPES))
        raise InputError(f"dtype is {dtype!r}, but must be one of {choices}.")
    model = None if base is None else str(_path(base, "base"))
    return commands.export(
        _path(run_dir, "run_dir"), _path(out_dir, "out_dir"), best, dtype, adapter, model
    )


def _path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} is {value!r:.80}, but must be a path.")
    return Path(value)


def _read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """A full disk may have left the file absent, or its last line torn."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]
