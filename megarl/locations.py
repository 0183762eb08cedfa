"""Where the files and models that a config names are, fixed for the length of a run."""

import os
import time

from megarl.agents.loading import anchored
from megarl.builtin import tasks, tiny_model
from megarl.checkpoint.as_model import model_folder, newest_checkpoint
from megarl.config import objects
from megarl.config.algorithm import Critic
from megarl.config.functions import anchor
from megarl.config.schema import Config, Model
from megarl.config.teacher import Teacher
from megarl.errors import InputError
from megarl.models.folder import about, hub_commit

__all__ = ["anchor_paths", "model_folder", "pin_revisions"]


def pin_revisions(config: Config) -> tuple[Config, list[str]]:
    """Puts the commit in each hub model's `revision`. Also notes on revisions that aren't used."""
    notes = []
    models: dict[str, Model | Critic | Teacher] = {
        "model": config.model,
        "critic": config.critic,
        "teacher": config.teacher,
    }
    for name, model in models.items():
        commit = None
        is_used = name != "critic" or config.algorithm.has_critic
        if is_used and model.path and model.path not in tiny_model.CONFIGS:
            with about(f"{name}.path"):
                commit = hub_commit(model.path, model.revision)
        if model.revision and not commit:
            notes.append(f"{name}.revision is not used, since {name}.path loads no hub model")
        config = config.replace(**{name: {"revision": commit}})
    teacher = config.teacher
    by_source = {source: _pinned(teacher, path) for source, path in teacher.by_source.items()}
    config = config.replace(teacher={"by_source": by_source})
    classifier = config.reward.model
    if classifier.path:
        with about("reward.model.path"):
            commit = hub_commit(classifier.path, classifier.revision)
        config = config.replace(reward={"model": {"revision": commit}})
    return config, notes


def _pinned(teacher: Teacher, path: str) -> str:
    """A path of `teacher.by_source`, which for a hub model becomes owner/model@commit."""
    if path == teacher.path or path in tiny_model.CONFIGS:
        return path
    model, revision = teacher.model_of(path)
    with about(teacher.key_of(path)):
        commit = hub_commit(model, revision)
        if revision and not commit:
            raise InputError(f"{model} is a folder, which has no revisions. Remove @{revision}.")
    return f"{model}@{commit}" if commit else path


def anchor_paths(config: Config) -> Config:
    """Makes paths absolute, so that the saved config runs from anywhere."""
    run = config.run
    run_dir = run.dir or os.environ.get("MEGARL_RUN_DIR") or time.strftime("runs/%Y%m%d-%H%M%S")
    resume = run.resume
    if resume and resume != "auto":
        resume = _absolute(resume)
    replay = config.rollout.replay
    return config.replace(
        model=_anchor_learner(config.model),
        critic=_anchor_learner(config.critic),
        teacher={
            "path": _anchor_model(config.teacher.path),
            "by_source": {
                source: _anchor_model(path) for source, path in config.teacher.by_source.items()
            },
        },
        data={
            "train": [_absolute(path) for path in config.data.train],
            "val": [_absolute(path) for path in config.data.val],
        },
        reward=config.reward.with_references(anchor)
        | {"model": {"path": _anchor_model(config.reward.model.path)}},
        algorithm={
            "advantage": _anchor_function(config.algorithm.advantage),
            "loss": _anchor_function(config.algorithm.loss),
        },
        rollout={"replay": _absolute(replay) if replay else replay} | anchored(config.rollout),
        run={
            "dir": _absolute(run_dir),
            "resume": resume,
            "callbacks": [anchor(name) for name in run.callbacks],
        },
    )


def _absolute(path: str) -> str:
    if path.startswith((tasks.PREFIX, objects.PREFIX)):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _anchor_learner(model: Model | Critic) -> dict[str, object]:
    adapters = model.lora.path and _absolute(model.lora.path)
    return {"path": _anchor_model(model.path), "lora": {"path": adapters}}


def _anchor_model(path: str | None) -> str | None:
    if not path or not os.path.isdir(_absolute(path)):
        return path
    folder = _absolute(path)
    return str(newest_checkpoint(folder) or folder)  # a run that is named may go on saving


def _anchor_function(reference: str | None) -> str | None:
    return anchor(reference) if reference else reference
