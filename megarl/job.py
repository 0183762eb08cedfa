"""A run's inputs, found and checked before any weight is loaded."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megarl.cluster.layout import Layout
from megarl.config.functions import split_function
from megarl.config.schema import Config
from megarl.data.prompts import Prompt
from megarl.data.sample_files import read_samples, step_files
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.examples import tasks, tiny_model
from megarl.inputs import load_prompts
from megarl.models.folder import find_model, weight_files
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.splits import check_layout
from megarl.rewards.scorer import Scorer


@dataclass(frozen=True)
class Job:
    config: Config  # with absolute paths
    layout: Layout
    spec: ModelSpec
    weights: dict[str, Path]
    tokenizer: Tokenizer
    scorer: Scorer
    train: Sequence[Prompt]
    val: Sequence[Prompt]
    replay: list[Path]
    notes: list[str]  # what the user should hear at start-up

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run.dir))

    @property
    def total_prompts(self) -> int:
        run = self.config.run
        if run.steps is None:
            return run.epochs * len(self.train)
        return run.steps * self.config.rollout.prompts_per_step

    @property
    def steps(self) -> int:
        if self.replay:
            return self.config.run.steps or len(self.replay)
        return math.ceil(self.total_prompts / self.config.rollout.prompts_per_step)


def model_folder(path: str, weights: bool = False) -> Path:
    return tiny_model.tiny_model() if path == tiny_model.NAME else find_model(path, weights)


def prepare(config: Config, ranks: int) -> Job:
    """Cheap checks come first, and the download of weights last."""
    config = _anchor(config)
    _check_run_dir(config)
    folder = model_folder(config.model.path)
    spec = read_spec(folder, config.max_sequence_tokens)
    layout = Layout.of(config, ranks)
    check_layout(layout, spec)

    replay = _check_replay(config, spec)
    if not replay and not config.data.train:
        raise InputError("data.train is empty. Name a prompt file: data.train=prompts.jsonl")
    scorer, tokenizer = Scorer(config.reward), Tokenizer(folder)
    (train, notes), (val, more) = (
        ([], []) if unused else load_prompts(config, split, tokenizer, spec.vocab, scorer)
        for split, unused in (("train", replay), ("val", not config.data.val))
    )
    notes += more
    if config.rollout.samples_per_prompt == 1 and not replay:
        notes.append("with one sample a prompt, GRPO has no baseline: the advantage is the reward")
    if config.rollout.truncated and not replay:
        notes.append("top-p and top-k widen the log-prob gap, so its alarm sees only gross faults")
    job = Job(config, layout, spec, {}, tokenizer, scorer, train, val, replay, notes)
    if (last := max(config.run.profile, default=0)) > job.steps:
        raise InputError(f"run.profile has step {last}, and the run has {job.steps}. Lower it.")
    return replace(job, weights=weight_files(model_folder(config.model.path, weights=True), spec))


def _anchor(config: Config) -> Config:
    """Makes paths absolute, so that the saved config runs from anywhere."""

    def absolute(path: str) -> str:
        return path if path.startswith(tasks.PREFIX) else os.path.abspath(os.path.expanduser(path))

    model, function, replay = config.model.path, config.reward.function, config.rollout.replay
    return config.replace(
        model={"path": absolute(model) if os.path.isdir(absolute(model)) else model},
        data={k: [absolute(path) for path in getattr(config.data, k)] for k in ("train", "val")},
        reward={"function": function and "{}:{}".format(*split_function(function))},
        rollout={"replay": replay and absolute(replay)},
        run={"dir": absolute(config.run.dir or time.strftime("runs/%Y%m%d-%H%M%S"))},
    )


def _check_run_dir(config: Config) -> None:
    path = Path(str(config.run.dir))
    existing = next(p for p in (path, *path.parents) if os.path.exists(p))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"run.dir: {existing} is not a folder that can be written. Name another.")
    if config.rollout.replay in (str(path), str(path / "samples")):
        raise InputError("rollout.replay reads from run.dir. Give this run another run.dir.")


def _check_replay(config: Config, spec: ModelSpec) -> list[Path]:
    if not config.rollout.replay:
        return []
    files = step_files(Path(config.rollout.replay))[: config.run.steps]
    if len(files) < (config.run.steps or 0):
        raise InputError(f"rollout.replay has {len(files)} step(s). Lower run.steps to that.")
    for path in files:
        read_samples(path, spec.vocab, config.max_sequence_tokens)
    return files
