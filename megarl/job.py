"""A run's inputs, found and checked before any weight is loaded."""

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from megarl.cluster.layout import Layout
from megarl.config.schema import Config
from megarl.data.files import Row, read_rows
from megarl.data.prompts import Prompt, tokenise
from megarl.data.sample_files import read_samples, step_files
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.examples import tasks, tiny_model
from megarl.models.folder import find_model, weight_files
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.splits import check_layout
from megarl.rewards.scorer import Scorer, split_function


@dataclass(frozen=True)
class Job:
    config: Config  # with absolute paths
    layout: Layout
    spec: ModelSpec
    weights: dict[str, Path]
    tokenizer: Tokenizer
    scorer: Scorer
    train: list[Prompt]
    val: list[Prompt]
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
    rows = {"train": [] if replay else _read(config.data.train), "val": _read(config.data.val)}
    scorer = Scorer(config.reward)
    scorer.check(rows["train"] + rows["val"])

    tokenizer, limit = Tokenizer(folder), config.data.max_prompt_tokens
    prompts, notes = {}, []
    for split, given in rows.items():
        prompts[split] = tokenise(given, tokenizer, limit, spec.vocab)
        if dropped := len(given) - len(prompts[split]):
            fact = f"{dropped} of {len(given)} prompts in data.{split} are over {limit} tokens"
            if not prompts[split]:
                raise InputError(f"{fact}. Raise data.max_prompt_tokens.")
            notes.append(f"{fact} (data.max_prompt_tokens) and were dropped")
    if config.rollout.samples_per_prompt == 1 and not replay:
        notes.append("with one sample a prompt, GRPO has no baseline: the advantage is the reward")
    if config.rollout.truncated and not replay:
        notes.append("top-p and top-k widen the log-prob gap, so its alarm sees only gross faults")
    blank = [row for split in rows.values() for row in split if row.ground_truth == ""]
    if blank and not config.reward.function:
        notes.append(f"{len(blank)} prompt(s) have an empty answer, the first at {blank[0].where}")
    train, val = prompts.values()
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


def _read(names: list[str]) -> list[Row]:
    files = (
        tasks.task_rows(n) if n.startswith(tasks.PREFIX) else read_rows(Path(n)) for n in names
    )
    return [row for rows in files for row in rows]
