"""Finding a run's teachers, and checking them before any weight is loaded."""

from dataclasses import replace
from pathlib import Path

from megarl.config.schema import Config
from megarl.config.teacher import Teacher
from megarl.data.prompts import Prompts
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, did_you_mean
from megarl.job import Job, ModelFiles
from megarl.locations import model_folder
from megarl.models.folder import about, weight_files
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.splits import check_layout, layout_for
from megarl.models.towers import check_sees_alike
from megarl.rewards.builtin import has_reward


def check_teachers(job: Job) -> list[str]:
    """Refuses a teacher that can't grade the actor's tokens. Returns notes for the user."""
    config = job.config
    _check_sources(job)
    notes = []
    for path in config.teacher.paths:
        with about(config.teacher.key_of(path)):
            folder = teacher_folder(config, path)
            spec = read_spec(folder, config.max_sequence_tokens)
            _check_tokens(job, Tokenizer(folder), spec)
            if job.has_images:
                check_sees_alike(spec.tower, job.spec.tower)
            check_layout(layout_for(spec, job.layout), replace(spec, vocab=job.spec.vocab))
        if spec.vocab != job.spec.vocab:
            notes.append(
                f"{path} pads its vocabulary to {spec.vocab} ids, and the actor to "
                f"{job.spec.vocab}: the KL is over the actor's"
            )
    return notes


def check_evaluation(job: Job) -> None:
    """Refuses an evaluation that would give no figure: of a distillation with no reward."""
    config = job.config
    if not config.algorithm.distills or config.rollout.brings_rewards:
        return
    if not any(has_reward(config.reward, prompt.row) for prompt in job.val):
        raise InputError(
            "No row of data.val has a reward, and an evaluation loads no teacher. Give the rows "
            "answers, or set reward.function. Training logs their KL as val/teacher_kl."
        )


def teacher_files(config: Config) -> list[ModelFiles]:
    """Each teacher as its files have it. They are downloaded if need be."""
    teachers = []
    for path in config.teacher.paths:
        with about(config.teacher.key_of(path)):
            folder = teacher_folder(config, path, weights=True)
            spec = read_spec(folder, config.max_sequence_tokens)
            teachers.append(ModelFiles(spec, weight_files(folder, spec)))
    return teachers


def teacher_folder(config: Config, path: str, weights: bool = False) -> Path:
    model, revision = config.teacher.model_of(path)
    return model_folder(model, weights, revision)


def _check_tokens(job: Job, tokenizer: Tokenizer, spec: ModelSpec) -> None:
    """Each of the actor's tokens must have the same id. The teacher may know more."""
    theirs = tokenizer.tokens[: spec.vocab]
    for number, token in enumerate(job.tokenizer.tokens[: job.spec.vocab]):
        other = theirs[number] if number < len(theirs) else None
        if other != token:
            found = "unused" if other is None else repr(other)
            raise InputError(
                f"its tokenizer differs from that of model.path: id {number} is {token!r} for "
                f"the actor, and {found} for the teacher. A teacher grades the actor's ids: use "
                "one with the same tokenizer."
            )


def _check_sources(job: Job) -> None:
    """Refuses rows that have no teacher."""
    settings = job.config.teacher
    if settings.path:
        return
    untaught = sorted(data_sources(job) - settings.by_source.keys())
    if untaught:
        raise InputError(
            f"No teacher is named for the data_source {untaught[0]!r}."
            f"{did_you_mean(untaught[0], settings.by_source)} Add it to teacher.by_source, or "
            "set teacher.path for all other sources."
        )


def data_sources(job: Job) -> set[str]:
    """Those of the job's rows, and of this rank's share of a replay."""
    sources = set(job.replayed_sources)
    for rows in (job.train, job.val):
        if isinstance(rows, Prompts):
            sources.update(rows.sources)
        else:
            sources.update(prompt.row.data_source for prompt in rows)
    return sources


def idle_teacher_notes(settings: Teacher, sources: set[str]) -> list[str]:
    """Notes on teachers that have no rows, given the `data_sources` of all ranks."""
    return [
        f"teacher.by_source names {source!r}, and none of these rows has that data_source."
        f"{did_you_mean(source, sources)}"
        for source in settings.by_source
        if source not in sources
    ]
