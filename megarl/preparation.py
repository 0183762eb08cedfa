"""From a config to a job: everything that can be checked before a weight is loaded."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megarl.callbacks import load_callbacks
from megarl.checkpoint.as_model import newest_checkpoint
from megarl.cluster.layout import Layout
from megarl.config.algorithm import GROUP_ADVANTAGES
from megarl.config.reward_model import RewardModel
from megarl.config.schema import Config
from megarl.config.teacher import Teacher
from megarl.data.prompts import Prompts
from megarl.data.route_files import check_routes, route_files
from megarl.data.sample_files import read_samples, step_files
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, check_writable
from megarl.inputs import load_prompts
from megarl.job import Job, ModelFiles
from megarl.locations import anchor_paths, model_folder, pin_revisions
from megarl.models.adapters import check_stages, trained_layers
from megarl.models.classifier import find_classifier
from megarl.models.folder import (
    about_the_critic,
    carried_files,
    carried_note,
    quantization_notes,
    weight_files,
)
from megarl.models.fp8 import check_fp8_model
from megarl.models.peft_folder import base_notes, starting_adapters
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.splits import check_layout
from megarl.models.towers import check_sees_alike
from megarl.rewards.scorer import Scorer
from megarl.rollout.episodes.checks import OptionalScorer, check_episodes
from megarl.supervised import load_demonstrations, validation_files
from megarl.teaching import check_teachers, teacher_files


def prepare(config: Config, ranks: int, train: bool = True) -> Job:
    """The job of a run, or without `train` of an evaluation.

    Cheap checks come first, and the download of weights last.
    """
    if train:
        _check_restarts(config)
    config, revision_notes = pin_revisions(anchor_paths(config))
    folder = model_folder(config.model.path, revision=config.model.revision)
    spec = read_spec(folder, config.max_sequence_tokens)
    layout = Layout.of(config, ranks)
    check_layout(layout, spec)
    check_fp8_model(config, spec)

    replay = []
    critic_spec = None
    if train:
        _check_expert_settings(config, spec)
        _check_run_dir(config)
        replay = _replay_files(config)
        critic_spec = _critic_spec(config, spec, layout)
        if not replay and not config.data.train:
            raise InputError("data.train is empty. Name a prompt file: data.train=prompts.jsonl")

    adapters = starting_adapters(config, spec, critic_spec)
    for role, start in adapters.items() if train else ():
        freezes = role == "actor" and config.algorithm.freeze_router
        trained = trained_layers(start.adapters, freezes)
        check_stages(trained, critic_spec if role == "critic" and critic_spec else spec, layout)

    scorer = Scorer(config.reward, is_optional=config.algorithm.distills)
    if config.rollout.brings_rewards:
        scorer = OptionalScorer(config.reward)
    tokenizer = Tokenizer(folder)
    job = Job(config, layout, folder, spec, {}, tokenizer, [], [], replay, [], adapters=adapters)
    job = replace(job, replayed_sources=_check_replayed_samples(job))
    job = _with_rows(job, scorer, train)
    if train:
        _check_training(job)
        job = replace(job, callbacks=load_callbacks(config.run.callbacks))
    if critic_spec:
        _check_same_tokens(config, tokenizer)
    if critic_spec and job.has_images:
        with about_the_critic():
            check_sees_alike(critic_spec.tower, spec.tower)
    notes = [*job.notes, *revision_notes, *_route_notes(job), *scorer.notes]
    notes += _cautions(job, train)
    notes += [note for start in adapters.values() for note in start.notes]
    notes += base_notes(config.model.lora, config.model.path)
    if config.reward.model.path and job.needs_engine:
        job = replace(job, reward_model=find_classifier(config.reward.model))
    if train and config.teacher.paths:
        notes += check_teachers(job)
        job = replace(job, teachers=teacher_files(config))
    return _with_weights(replace(job, notes=notes), critic_spec)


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
    if config.rollout.has_episodes:
        generated = config.data.train if train and config.generates_samples else []
        notes += check_episodes(config, job.tokenizer, [*generated, *config.data.val])
    return replace(job, notes=notes)


def _with_weights(job: Job, critic_spec: ModelSpec | None) -> Job:
    """The job with the files of its weights, which are downloaded if need be."""
    config = job.config
    folder = model_folder(config.model.path, weights=True, revision=config.model.revision)
    job = replace(job, folder=folder, weights=weight_files(folder, job.spec))
    job = replace(job, notes=[*job.notes, *quantization_notes(folder)])
    carried = carried_files(folder, job.spec)
    if carried:
        job = replace(job, carried=carried, notes=[*job.notes, carried_note(carried)])
    if critic_spec is None:
        return job
    critic_weights = job.weights
    if config.critic.path:
        with about_the_critic():
            critic_weights = weight_files(_critic_folder(config, weights=True), critic_spec)
    return replace(job, critic=ModelFiles(critic_spec.as_critic(), critic_weights))


def _check_training(job: Job) -> None:
    config = job.config
    if job.train and not job.epoch_prompts:
        raise InputError(
            f"data.drop_last leaves nothing of {len(job.train)} prompts, which don't fill a step. "
            "Lower rollout.prompts_per_step."
        )
    if config.data.weights and isinstance(job.train, Prompts):
        files = zip(config.data.train, config.data.weights, job.train.file_sizes, strict=True)
        for name, weight, size in files:
            if weight and not size:
                raise InputError(
                    f"data.weights asks for prompts of {name}, and all of them were dropped as "
                    "too long. Raise data.max_prompt_tokens, or give it a weight of 0."
                )
    last_profiled = max(config.run.profile, default=0)
    if last_profiled > job.steps:
        raise InputError(
            f"run.profile has step {last_profiled}, and the run has {job.steps}. Lower it."
        )
    from megarl.algorithms.choice import choose_advantage, choose_loss  # brings torch

    choose_advantage(config.algorithm)
    choose_loss(config.algorithm)


def _cautions(job: Job, train: bool) -> Iterator[str]:
    """Notes on settings that work, but hardly as their user expects."""
    config = job.config
    if job.train:
        yield from _sampling_cautions(config)
    if job.spec.rope.is_long(config.max_sequence_tokens):
        yield (
            "the length limit is beyond original_max_position_embeddings, so every sequence takes "
            "LongRoPE's long factors, as in vLLM; transformers gives shorter ones the short factors"
        )
    if train and config.model.lora.is_on and newest_checkpoint(config.model.path):
        yield (
            f"the adapters will need {config.model.path} as their base, and its run may delete "
            "it. To be safe, start from its export"
        )
    if job.replay and config.reward.shapes:
        yield "a replay takes its rewards as they were saved: they are not shaped again"
    if train and not config.teacher.paths and config.teacher != Teacher():
        yield "the settings under teacher are not used, since teacher.path is not set"
    if not config.reward.model.path and config.reward.model != RewardModel():
        yield "the settings under reward.model are not used, since reward.model.path is not set"
    if config.reward.model.path and not job.needs_engine:
        yield "reward.model.path is not used, since this run generates nothing to score"
    if train and config.critic.lora.is_on and not config.algorithm.has_critic:
        yield "critic.lora is not used, since this algorithm has no critic"
    if train and config.algorithm.has_critic and config.critic.warmup_steps >= job.steps:
        yield "critic.warmup_steps covers the whole run: the actor will never learn"


def _sampling_cautions(config: Config) -> Iterator[str]:
    rollout = config.rollout
    advantage = config.algorithm.advantage_name
    has_lone_samples = any(stage.samples_per_prompt == 1 for stage in rollout.stages)
    if advantage in GROUP_ADVANTAGES and has_lone_samples:
        yield f"with one sample a prompt, the {advantage} advantage has no baseline"
    is_uncorrected = config.algorithm.importance.level == "none"
    if rollout.max_staleness and is_uncorrected and config.algorithm.old_logprobs == "trainer":
        yield "with algorithm.importance.level=none, nothing corrects for stale samples"
    if rollout.fp8 and is_uncorrected and config.algorithm.old_logprobs == "trainer":
        yield "with algorithm.importance.level=none, nothing corrects for sampling in FP8"
    if rollout.truncated:
        yield "top-p and top-k widen the log-prob gap, so its alarm sees only gross faults"
    if config.eval.samples_per_prompt > 1 and not config.eval.temperature:
        yield "at eval.temperature=0, a validation prompt's samples are all the same"


def _critic_folder(config: Config, weights: bool = False) -> Path:
    model = config.critic if config.critic.path else config.model
    return model_folder(str(model.path), weights, model.revision)


def _check_expert_settings(config: Config, spec: ModelSpec) -> None:
    algorithm = config.algorithm
    is_set = {
        "routing_replay": algorithm.routing_replay in ("engine", "trainer"),
        "balance_coef": algorithm.balance_coef > 0,
        "router_z_coef": algorithm.router_z_coef > 0,
        "freeze_router": algorithm.freeze_router,
    }
    for key in is_set:
        if is_set[key] and spec.router is None:
            raise InputError(
                f"algorithm.{key} is for experts, and a {spec.family} model has none. Remove it."
            )


def _critic_spec(config: Config, actor: ModelSpec, layout: Layout) -> ModelSpec | None:
    """The language model under the value head, if the algorithm has a critic."""
    if not config.algorithm.has_critic:
        return None
    with about_the_critic():
        spec = read_spec(_critic_folder(config), config.max_sequence_tokens)
        check_layout(layout if spec.router else replace(layout, ep=1, etp=1, engine_ep=False), spec)
    if spec.vocab < actor.vocab:
        raise InputError(
            f"critic.path has {spec.vocab} token ids, and the actor {actor.vocab}. "
            "The critic reads the actor's ids: use a model with the same vocabulary."
        )
    return spec


def _check_same_tokens(config: Config, actor: Tokenizer) -> None:
    if not config.critic.path:
        return
    folder = _critic_folder(config)
    if not any(folder.glob("tokenizer.*")):
        return
    ids = range(actor.size * 9 // 10)  # tuned models rename the special tokens at the end
    if Tokenizer(folder).decode(ids) != actor.decode(ids):
        raise InputError(
            "critic.path has another tokenizer than model.path. The critic reads the actor's "
            "ids: use a model of the same family."
        )


def _check_restarts(config: Config) -> None:
    has_fixed_dir = config.run.dir or os.environ.get("MEGARL_RUN_DIR")
    if not has_fixed_dir and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise InputError("torchrun's restarts can resume only in a fixed directory. Set run.dir.")


def _check_run_dir(config: Config) -> None:
    path = Path(str(config.run.dir))
    check_writable(path, "run.dir")
    resume = config.run.resume
    is_missing = resume not in ("auto", False, "") and not os.path.isdir(resume)
    if is_missing and not (path / "checkpoints").exists():
        raise InputError(f"run.resume: {resume} is no folder. Use auto, false or a checkpoint.")
    if Path(config.model.path).is_relative_to(path / "checkpoints"):
        raise InputError("model.path is a checkpoint of run.dir. Give this run another run.dir.")
    if config.rollout.replay in (str(path), str(path / "samples")):
        raise InputError("rollout.replay reads from run.dir. Give this run another run.dir.")


def _replay_files(config: Config) -> list[Path]:
    """The kept samples of each step to replay."""
    if not config.rollout.replay:
        return []
    files = step_files(Path(config.rollout.replay))[: config.run.steps]
    if len(files) < (config.run.steps or 0):
        raise InputError(f"rollout.replay has {len(files)} step(s). Lower run.steps to that.")
    return files


def _check_replayed_samples(job: Job) -> frozenset[str]:
    """Reads a replay's files, which running ranks share out. Returns the data sources in them."""
    sources: set[str] = set()
    form = job.route_format
    share = slice(int(os.environ.get("RANK", 0)), None, int(os.environ.get("WORLD_SIZE", 1)))
    for path in job.replay[share]:
        samples = read_samples(
            path, job.spec.vocab, job.config.max_sequence_tokens, job.place_image
        )
        if form and route_files(path):
            check_routes(path, samples, form)
        sources.update(sample.data_source for sample in samples)
    return frozenset(sources)


def _route_notes(job: Job) -> list[str]:
    unrouted = [path for path in job.replay if job.route_format and not route_files(path)]
    if not unrouted:
        return []
    return [
        f"{len(unrouted)} of the {len(job.replay)} replayed step(s) have no routes, starting with "
        f"{unrouted[0].name}: there the trainer chooses the experts itself"
    ]
