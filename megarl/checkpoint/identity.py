"""What a checkpoint knows its experiment by, and how a job differs from that."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megarl.agents.loading import references
from megarl.checkpoint import measure
from megarl.checkpoint.folder import MODEL, Checkpoint
from megarl.checkpoint.state import State, saved_config
from megarl.config import objects
from megarl.config.functions import is_users, source_files
from megarl.config.load import flatten
from megarl.config.schema import Config
from megarl.data.prompts import rows_digest
from megarl.errors import InputError
from megarl.job import Job
from megarl.models import peft_folder
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.stored import tensors_in, weights_digest

AFRESH = "name another run.dir, or start afresh with run.resume=false"
# What may change between attempts without a word, because nothing learned depends on it, or
# because its content is compared instead.
_FREE = (
    *("memory.", "parallel.", "eval.", "run.", "data.train", "data.val"),
    *("model.path", "model.revision", "model.backend", "critic.path", "critic.revision"),
    *("model.lora.path", "critic.lora.path", "model.fused_mlp"),
    *("reward.workers", "reward.nodes", "reward.calls_in_flight", "reward.retries"),
    *(
        "reward.judge.url",
        "rollout.max_failed_share",
        "rollout.endpoint_host",
        "rollout.send_adapters",
        "rollout.fused_decode",
    ),
    *("rollout.engine", "rollout.tp", "rollout.gpus", "rollout.samples_in_flight"),
)
_BOUND = ("run.steps", "run.epochs", "run.seed")
_FUNCTIONS = ("algorithm.advantage", "algorithm.loss", "rollout.agent")
_SAMPLED_PROMPTS = 256


def experiment(job: Job) -> State:
    """The part of a checkpoint's state that stays the same while one command runs."""
    config = job.config
    functions = [*config.reward.references, config.algorithm.advantage, config.algorithm.loss]
    functions += references(config.rollout)
    identity = {
        "code": _code_digests(functions),
        "model": _fields(job.spec) | {"weights": weights_digest(job.weights)},
        "prompts": f"{len(job.train)} prompts with digest {_sampled_ids_digest(job)}",
        "rows": rows_digest(job.train),
    }
    if job.adapters:
        identity["adapters"] = _adapters(job)
    if config.model.lora.path:
        identity["first_adapters"] = weights_digest(
            tensors_in(Path(config.model.lora.path, peft_folder.WEIGHTS))
        )
    if job.teachers:
        digests = [weights_digest(teacher.weights) for teacher in job.teachers]
        identity["teachers"] = dict(zip(config.teacher.paths, digests, strict=True))
    reward_code = _code_digests([*config.reward.references, *references(config.rollout)])
    validation_rows = rows_digest(job.val) + (rows_digest(job.held_out) if job.held_out else "")
    return {
        "identity": identity,
        # As asked for, so that an `auto` compares equal on other hardware.
        "config": config.model_dump(mode="json"),
        "measure": measure.describe(config, validation_rows, reward_code),
    }


def prompt_count(state: State) -> int:
    return int(state["identity"]["prompts"].partition(" ")[0])


def differences(job: Job, now: State, checkpoint: Checkpoint) -> Iterator[str]:
    """Warnings for a resume, given the job's `experiment`. Another model is refused."""
    then = checkpoint.state
    _check_models(job, now, checkpoint)
    _check_adapters(job, now, checkpoint)
    # The first release has only a sample of the prompts' ids.
    digest = "rows" if "rows" in then["identity"] else "prompts"
    if then["identity"][digest] != now["identity"][digest]:
        yield (
            f"this resume changes the experiment: the rows of data.train differ (it had "
            f"{prompt_count(then)} prompts, and has {prompt_count(now)}). Its position in them "
            "stays, so some may be skipped or repeated"
        )
    if then["identity"].get("first_adapters") != now["identity"].get("first_adapters"):
        yield (
            "this resume may change the experiment: model.lora.path holds other adapters than the "
            "run began with, and a KL term takes them as its reference"
        )
    for path, weights in now["identity"].get("teachers", {}).items():
        if then["identity"].get("teachers", {}).get(path, weights) != weights:
            yield f"this resume changes the experiment: the teacher {path} has other weights now"
    if not measure.same_validation_rows(then, now):
        yield "the rows of data.val differ, so new validation scores don't compare with old ones"
    for name, digest in now["identity"]["code"].items():
        if then["identity"]["code"].get(name, digest) != digest:
            yield f"this resume may change the experiment: {name} has been edited"
    earlier = saved_config(then)
    if job.config.model.dtype == then["dtype"]:  # config.yaml spells `auto` out
        earlier = earlier.replace(model={"dtype": then["dtype"]})
    if not job.spec.router:
        earlier = earlier.replace(algorithm={"routing_replay": job.config.algorithm.routing_replay})
    if not job.spec.tower:
        earlier = earlier.replace(model={"train_tower": job.config.model.train_tower})
    changes = list(changed_settings(earlier, job.config))
    if changes:
        yield f"this resume changes the experiment: {'; '.join(changes)}"


def changed_settings(then: Config, now: Config) -> Iterator[str]:
    before = _bound_settings(then)
    after = _bound_settings(now)
    for key in after | before:
        # Only a key inside a mapping, such as reward.kwargs, can be absent.
        old = before.get(key)
        new = after.get(key)
        if old != new and {} not in (old, new):
            yield f"{key} was {json.dumps(old)} and is {json.dumps(new)}"


def _bound_settings(config: Config) -> dict[str, Any]:
    """The settings on which learning depends. A user's file may move."""
    settings = {}
    values = config.model_dump(mode="json")
    values["reward"] |= config.reward.with_references(_without_folder)
    values["rollout"]["tools"] = [Path(tool).name for tool in config.rollout.tools]
    for key, value in flatten(values).items():
        is_environment = f"{key}.".startswith("rollout.environment.")
        if (key.startswith(_FUNCTIONS) or is_environment) and isinstance(value, str):
            settings[key] = _without_folder(value)
        elif key in _BOUND or not key.startswith(_FREE):
            settings[key] = value
    return settings


def _without_folder(reference: str) -> str:
    return Path(reference).name if is_users(reference) else reference


def _check_models(job: Job, now: State, checkpoint: Checkpoint) -> None:
    then = checkpoint.state["identity"]["model"]
    earlier = saved_config(checkpoint.state)
    rope = job.spec.rope
    if rope.is_long(earlier.max_sequence_tokens) != rope.is_long(job.config.max_sequence_tokens):
        raise InputError(
            f"{checkpoint.path} was trained with up to {earlier.max_sequence_tokens} tokens, and "
            f"LongRoPE has other factors at this run's limit. Set the lengths back, {AFRESH}."
        )
    folder = checkpoint.path / MODEL
    if (folder / "config.json").is_file():  # parsed again, it has the fields added since
        then = then | _fields(read_spec(folder, earlier.max_sequence_tokens))
    fields = now["identity"]["model"]
    changed = [name for name, value in fields.items() if then.get(name, value) != value]
    if changed:
        model = earlier.model
        pinned = f" and model.revision={model.revision}" if model.revision else ""
        raise InputError(
            f"{checkpoint.path} was trained from another model ({model.path}; they differ in "
            f"{', '.join(changed)}). Set model.path back{pinned}, {AFRESH}."
        )
    if job.critic and "critic" not in checkpoint.roles:
        raise InputError(f"{checkpoint.path} has no critic. Set algorithm.name back, {AFRESH}.")


def _fields(spec: ModelSpec) -> dict[str, Any]:
    """As they read back from JSON."""
    return dict(json.loads(json.dumps(asdict(spec))))


def _adapters(job: Job) -> State:
    """Each learner's adapters, with the base that the checkpoint lacks, as JSON holds them."""
    adapters = {}
    for role, start in job.adapters.items():
        base = job.critic.weights if role == "critic" and job.critic else job.weights
        modules = {module: list(adapter) for module, adapter in start.adapters.items()}
        adapters[role] = {"base": weights_digest(base), "modules": modules}
    return adapters


def _check_adapters(job: Job, now: State, checkpoint: Checkpoint) -> None:
    saved = saved_config(checkpoint.state)
    for role, key, model in (("actor", "model", saved.model), ("critic", "critic", saved.critic)):
        then = checkpoint.state["identity"].get("adapters", {}).get(role, {})
        ours = now["identity"].get("adapters", {}).get(role, {})
        if then.get("modules") != ours.get("modules") and (role == "actor" or job.critic):
            settings = json.dumps(model.lora.model_dump(mode="json"))
            raise InputError(
                f"The {role}'s adapters differ from those of {checkpoint.path}. "
                f"Set {key}.lora back to {settings}, {AFRESH}."
            )
        if then and ours and then["base"] != ours["base"]:
            raise InputError(
                f"The {role}'s adapters in {checkpoint.path} were trained on another model "
                f"({model.path or saved.model.path}). Set {key}.path back, {AFRESH}."
            )


def _sampled_ids_digest(job: Job) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for index in range(0, len(job.train), len(job.train) // _SAMPLED_PROMPTS + 1):
        prompt = job.train[index]
        digest.update(prompt.ids.tobytes() + str(prompt.row.ground_truth).encode())
    return digest.hexdigest()


def _code_digests(functions: Iterable[str]) -> dict[str, str]:
    """Of users' files and those that they import, by their paths from the function's folder."""
    paths: dict[str, Path] = {}
    digests = {}
    for reference in functions:
        if objects.is_object(reference):
            digests[reference] = objects.digest(reference)
            continue
        files = source_files(reference)
        for path in files:
            name = os.path.relpath(path, files[0].parent)
            if paths.get(name, path) != path:  # another function's folder has this name too
                name = f"{files[0].parent.name}/{name}"
            paths[name] = path
    for name, path in paths.items():
        digests[name] = hashlib.blake2b(path.read_bytes()).hexdigest()[:16]
    return digests
