"""A run's inputs, found and checked before any weight is loaded."""

import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from megarl.builtin import tasks, tiny_model
from megarl.checkpoint.as_model import checkpoint_model, newest_checkpoint
from megarl.cluster.layout import Layout
from megarl.config.algorithm import Critic
from megarl.config.functions import anchor
from megarl.config.schema import Config, Model
from megarl.data.prompts import Prompt
from megarl.data.sample_files import read_samples, step_files
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, check_writable
from megarl.inputs import load_prompts
from megarl.models.folder import about_the_critic, find_model, hub_commit, weight_files
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.splits import check_layout
from megarl.rewards.scorer import Scorer
from megarl.supervised import load_demonstrations, validation_files


@dataclass(frozen=True)
class Job:
    config: Config  # with absolute paths, and a hub model's commit
    layout: Layout
    folder: Path  # the model's
    spec: ModelSpec
    weights: dict[str, Path]
    tokenizer: Tokenizer
    train: Sequence[Prompt]
    val: Sequence[Prompt]  # validated by reward
    replay: list[Path]
    notes: list[str]  # what the user should hear at start-up
    critic: tuple[ModelSpec, dict[str, Path]] | None = None  # with its weights
    origin: tuple[int, ...] = (0, 0)  # the step and prompt since which steps have had this size
    kept_epoch: int = 0  # an epoch's prompts before a resume, which must not shift the epochs
    held_out: Sequence[Prompt] = ()  # a supervised run's rows of data.val that have responses

    @property
    def needs_engine(self) -> bool:
        return bool(self.val) or self.config.generates_samples

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run.dir))

    @property
    def epoch_prompts(self) -> int:
        spare = len(self.train) % self.config.rollout.prompts_per_step
        return self.kept_epoch or len(self.train) - spare * self.config.data.drop_last

    @property
    def total_prompts(self) -> int:
        run = self.config.run
        return sys.maxsize if run.steps else run.epochs * self.epoch_prompts

    @property
    def steps(self) -> int:
        if self.replay:
            return self.config.run.steps or len(self.replay)
        left = (self.total_prompts - self.origin[1]) / self.config.rollout.prompts_per_step
        return self.config.run.steps or self.origin[0] + math.ceil(left)

    def ends(self, step: int, prompts: int) -> bool:
        """Dynamic sampling can use the prompts up before the planned last step."""
        return step >= self.steps or (not self.replay and prompts >= self.total_prompts)


def model_folder(path: str, weights: bool = False, revision: str | None = None) -> Path:
    if path == tiny_model.NAME:
        return tiny_model.tiny_model()
    checkpoint = newest_checkpoint(path)
    if checkpoint:
        return checkpoint_model(checkpoint, weights)
    return find_model(path, weights, revision)


def prepare(config: Config, ranks: int, train: bool = True) -> Job:
    """Cheap checks come first, and the download of weights last."""
    named = config.run.dir or os.environ.get("MEGARL_RUN_DIR")
    if train and not named and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise InputError("torchrun's restarts can resume only in a fixed directory. Set run.dir.")
    config, unused_revisions = _pin(_anchor(config))
    folder = model_folder(config.model.path, revision=config.model.revision)
    spec = read_spec(folder, config.max_sequence_tokens)
    if spec.router:
        raise InputError(f"model.path: the experts of a {spec.family} model can't be trained yet.")
    layout = Layout.of(config, ranks)
    check_layout(layout, spec)
    replay, critic = [], None
    if train:
        _check_run_dir(config)
        replay, critic = _check_replay(config, spec), _check_critic(config, spec, layout)
        if not replay and not config.data.train:
            raise InputError("data.train is empty. Name a prompt file: data.train=prompts.jsonl")

    scorer, tokenizer = Scorer(config.reward), Tokenizer(folder)
    job = Job(config, layout, folder, spec, {}, tokenizer, [], [], replay, notes=[])
    job = _with_rows(job, scorer, train)
    prompts = job.train
    notes = job.notes
    notes += [*unused_revisions, *scorer.notes, *(_cautions(config) if prompts else ())]
    if replay and config.reward.shapes:
        notes.append("a replay takes its rewards as they were saved: they are not shaped again")
    if prompts and not job.epoch_prompts:
        raise InputError(
            f"data.drop_last leaves nothing of {len(prompts)} prompts, which don't fill a step. "
            "Lower rollout.prompts_per_step."
        )
    if train and (last := max(config.run.profile, default=0)) > job.steps:
        raise InputError(f"run.profile has step {last}, and the run has {job.steps}. Lower it.")
    if train:
        from megarl.algorithms.choice import choose_advantage, choose_loss  # brings torch

        choose_advantage(config.algorithm)
        choose_loss(config.algorithm)
    if critic:
        _check_same_tokens(config, tokenizer)
        if config.critic.warmup_steps >= job.steps:
            notes.append("critic.warmup_steps covers the whole run: the actor will never learn")
    folder = model_folder(config.model.path, True, config.model.revision)
    files = weights = weight_files(folder, spec)
    if critic and config.critic.path:
        with about_the_critic():
            files = weight_files(_critic_folder(config, weights=True), critic)
    job = replace(job, folder=folder, weights=weights)
    return replace(job, critic=(critic.as_critic(), files) if critic else None)


def _with_rows(job: Job, scorer: Scorer, train: bool) -> Job:
    """The job with its rows for training and for validation, and the notes on them."""
    config = job.config
    model = (job.tokenizer, job.spec.vocab)
    notes: list[str] = []
    if train and not job.replay:
        if config.algorithm.supervised:
            rows, notes = load_demonstrations(config, "train", config.data.train, *model)
        else:
            rows, notes = load_prompts(config, "train", *model, scorer)
        job = replace(job, train=rows)

    if config.algorithm.supervised and config.data.val:
        files = validation_files(config)
        if not train and not files.by_reward:
            raise InputError(
                "Evaluation scores what the model generates, and the rows of data.val have "
                "responses for a held-out loss. Name prompts with answers: data.val=test.jsonl"
            )
        if train and files.by_loss:
            rows, more = load_demonstrations(config, "val", files.by_loss, *model)
            job = replace(job, held_out=rows)
            notes += more
        config = config.replace(data={"val": files.by_reward})
    if config.data.val:
        rows, more = load_prompts(config, "val", *model, scorer)
        job = replace(job, val=rows)
        notes += more
    return replace(job, notes=notes)


def _pin(config: Config) -> tuple[Config, list[str]]:
    """Puts the commit in each hub model's `revision`. Also notes on revisions that aren't used."""
    notes = []
    models: dict[str, Model | Critic] = {"model": config.model, "critic": config.critic}
    for name, model in models.items():
        commit = None
        is_used = name == "model" or config.algorithm.has_critic
        if is_used and model.path and model.path != tiny_model.NAME:
            with about_the_critic() if name == "critic" else nullcontext():
                commit = hub_commit(model.path, model.revision)
        if model.revision and not commit:
            notes.append(f"{name}.revision is not used, since {name}.path loads no hub model")
        config = config.replace(**{name: {"revision": commit}})
    return config, notes


def _critic_folder(config: Config, weights: bool = False) -> Path:
    model = config.critic if config.critic.path else config.model
    return model_folder(str(model.path), weights, model.revision)


def _cautions(config: Config) -> Iterator[str]:
    settings, advantage = config.rollout, config.algorithm.advantage_name
    by_group = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline", "group_norm")
    if advantage in by_group and any(s.samples_per_prompt == 1 for s in settings.stages):
        yield f"with one sample a prompt, the {advantage} advantage has no baseline"
    uncorrected = config.algorithm.importance.level == "none"
    if settings.max_staleness and uncorrected and config.algorithm.old_logprobs == "trainer":
        yield "with algorithm.importance.level=none, nothing corrects for stale samples"
    if settings.truncated:
        yield "top-p and top-k widen the log-prob gap, so its alarm sees only gross faults"
    if config.eval.samples_per_prompt > 1 and not config.eval.temperature:
        yield "at eval.temperature=0, a validation prompt's samples are all the same"


def _check_critic(config: Config, actor: ModelSpec, layout: Layout) -> ModelSpec | None:
    """The language model under the value head."""
    if not config.algorithm.has_critic:
        return None
    with about_the_critic():
        folder = _critic_folder(config)
        check_layout(layout, spec := read_spec(folder, config.max_sequence_tokens))
    if spec.vocab < actor.vocab:
        raise InputError(
            f"critic.path has {spec.vocab} token ids, and the actor {actor.vocab}. "
            "The critic reads the actor's ids: use a model with the same vocabulary."
        )
    return spec


def _check_same_tokens(config: Config, actor: Tokenizer) -> None:
    if config.critic.path and any((folder := _critic_folder(config)).glob("tokenizer.*")):
        ids = range(actor.size * 9 // 10)  # tuned models rename the special tokens at the end
        if Tokenizer(folder).decode(ids) != actor.decode(ids):
            raise InputError(
                "critic.path has another tokenizer than model.path. The critic reads the actor's "
                "ids: use a model of the same family."
            )


def _anchor(config: Config) -> Config:
    """Makes paths absolute, so that the saved config runs from anywhere."""

    def absolute(path: str) -> str:
        return path if path.startswith(tasks.PREFIX) else os.path.abspath(os.path.expanduser(path))

    def model(path: str | None) -> str | None:
        if not (path and os.path.isdir(absolute(path))):
            return path
        return str(newest_checkpoint(absolute(path)) or absolute(path))  # a run may go on

    def function(name: str | None) -> str | None:
        return name and anchor(name)

    replay, resume = config.rollout.replay, config.run.resume
    dated = time.strftime("runs/%Y%m%d-%H%M%S")
    return config.replace(
        model={"path": model(config.model.path)},
        critic={"path": model(config.critic.path)},
        data={k: [absolute(path) for path in getattr(config.data, k)] for k in ("train", "val")},
        reward={
            "function": function(config.reward.function),
            "sources": {source: anchor(name) for source, name in config.reward.sources.items()},
        },
        algorithm={k: function(getattr(config.algorithm, k)) for k in ("advantage", "loss")},
        rollout={"replay": replay and absolute(replay)},
        run={
            "dir": absolute(config.run.dir or os.environ.get("MEGARL_RUN_DIR") or dated),
            "resume": absolute(resume) if resume and resume != "auto" else resume,
        },
    )


def _check_run_dir(config: Config) -> None:
    path = Path(str(config.run.dir))
    check_writable(path, "run.dir")
    named = config.run.resume != "auto" and config.run.resume
    if named and not os.path.isdir(named) and not (path / "checkpoints").exists():
        raise InputError(f"run.resume: {named} is no folder. Use auto, false or a checkpoint.")
    if Path(config.model.path).is_relative_to(path / "checkpoints"):
        raise InputError("model.path is a checkpoint of run.dir. Give this run another run.dir.")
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
