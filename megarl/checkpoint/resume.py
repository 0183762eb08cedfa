"""Which checkpoint a run goes on from, and whether it is still the same experiment."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from megarl.checkpoint.folder import Checkpoint, Team, choose, listed, newest_whole
from megarl.cluster.status import restarted
from megarl.cluster.world import World
from megarl.config.functions import source_files
from megarl.config.load import flatten, merge
from megarl.errors import InputError
from megarl.job import Job
from megarl.monitor.console import warn
from megarl.monitor.run_dir import OUTPUTS

# What may change between attempts without a word, because nothing learned depends on it.
_FREE = (
    *("memory.", "parallel.", "eval.", "run.", "data.val", "reward.workers", "reward.nodes"),
    *("model.path", "model.backend", "critic.path"),
    *("rollout.engine", "rollout.tp", "rollout.gpus", "rollout.samples_in_flight"),
)
_BOUND = ("run.steps", "run.epochs", "run.seed")
_AFRESH = "name another run.dir, or start afresh with run.resume=false"


def identity(job: Job) -> dict[str, Any]:
    """Of the model and the prompts, wherever they lie. It samples each tensor and the prompts."""
    weights, prompts = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    for name, path in sorted(job.weights.items()):
        with safe_open(path, "pt") as file:
            weights.update(file.get_slice(name)[:4].float().numpy().tobytes())
    for i in range(0, len(job.train), len(job.train) // 256 + 1):
        prompts.update(job.train[i].ids.tobytes() + str(job.train[i].row.ground_truth).encode())
    code = (
        *job.config.reward.references,
        job.config.algorithm.advantage,
        job.config.algorithm.loss,
    )
    files = [path for name in code if name for path in source_files(name)[:1]]
    return {
        "code": {path.name: hashlib.blake2b(path.read_bytes()).hexdigest()[:16] for path in files},
        "model": json.loads(json.dumps(asdict(job.spec))) | {"weights": weights.hexdigest()},
        "prompts": f"{len(job.train)} prompts with digest {prompts.hexdigest()}",
    }


def find_start(job: Job, world: World) -> tuple[Job, Checkpoint | None]:
    """The job's notes gain what differs from the checkpoint's run. Nothing is moved yet."""
    wanted, found, damage = job.config.run.resume, None, list[str]()
    if wanted or any(world.gather(restarted())):
        team = Team(world.rank, world.size, world.gather, world.pulse.tick)
        found, damage = newest_whole(job.run_dir / "checkpoints", team)
    # Other values say how a run starts. After a requeue, its own checkpoints count.
    if wanted != "auto" and not (found and _came_from(found) == wanted):
        found, damage = world.from_first(lambda: choose(Path(wanted))) if wanted else (None, [])
    for sentence in damage if world.rank == 0 else ():
        warn(f"{sentence}. It stays where it is, and is passed over.")
    if not found:
        if damage:
            raise InputError(f"No checkpoint in {job.run_dir} is whole. Restore one, {_AFRESH}.")
        return job, None
    notes = world.from_first(lambda: list(_differences(job, found)))
    return _continued(replace(job, notes=[*job.notes, *notes]), found), found


def _continued(job: Job, checkpoint: Checkpoint) -> Job:
    """Counts steps and epochs so that no prompt is lost or repeated."""
    state, size = checkpoint.state, job.config.rollout.prompts_per_step
    then, origin = state["config"], tuple(state["origin"])
    trained = state["trainer"]["prompts"]["trained"]
    short = trained < origin[1] + (checkpoint.step - origin[0]) * size  # as a run's last step is
    if short or then["rollout"]["prompts_per_step"] != size:
        origin = (checkpoint.step, trained)
    drops = then["data"]["drop_last"] and job.config.data.drop_last
    same = state["identity"]["prompts"].startswith(f"{len(job.train)} ")
    return replace(job, origin=origin, kept_epoch=state["epoch"] if drops and same else 0)


def _came_from(checkpoint: Checkpoint) -> object:
    return checkpoint.state["config"]["run"]["resume"]


def _differences(job: Job, checkpoint: Checkpoint) -> Iterator[str]:
    then, now = checkpoint.state["identity"], identity(job)
    config = checkpoint.state["config"]
    if changed := [
        name for name, value in now["model"].items() if then["model"].get(name, value) != value
    ]:
        raise InputError(
            f"{checkpoint.path} was trained from another model ({config['model']['path']}; they "
            f"differ in {', '.join(changed)}). Set model.path back, {_AFRESH}."
        )
    if job.critic and "critic" not in checkpoint.roles:
        raise InputError(f"{checkpoint.path} has no critic. Set algorithm.name back, {_AFRESH}.")
    if then["prompts"] != now["prompts"]:
        yield (
            f"this resume changes the experiment: it had {then['prompts']}, and has "
            f"{now['prompts']}. Its position in them stays, so some may be skipped or repeated"
        )
    for name, digest in now["code"].items():
        if then["code"].get(name, digest) != digest:
            yield f"this resume may change the experiment: {name} has been edited"
    if job.config.model.dtype == checkpoint.state["dtype"]:  # config.yaml spells `auto` out
        config = merge(config, {"model": {"dtype": job.config.model.dtype}})
    if changes := list(changed_settings(config, job.config.model_dump(mode="json"))):
        yield f"this resume changes the experiment: {'; '.join(changes)}"


def changed_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    before = flatten(then)
    for key, value in flatten(now).items():
        matters = key in _BOUND or not key.startswith(_FREE)
        if matters and before.get(key, value) != value:
            yield f"{key} was {json.dumps(before[key])} and is {json.dumps(value)}"


def set_aside(job: Job, start: Checkpoint | None) -> Path | None:
    """Moves another run's files, or the checkpoints past a named one, into `earlier/N`."""
    run_dir, root = job.run_dir, job.run_dir / "checkpoints"
    if start is None or not start.lies_in(root):
        old = [path for name in OUTPUTS if (path := run_dir / name).exists()]
    elif job.config.run.resume not in ("auto", _came_from(start)):
        old = [path for step, path in listed(root) if step > start.step]
    else:
        old = []
    if not old:
        return None
    kept = next(p for n in itertools.count(1) if not (p := run_dir / f"earlier/{n}").exists())
    for path in old:
        (target := kept / path.relative_to(run_dir)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    for name in OUTPUTS[1:] if start and start.lies_in(root) else ():
        if (path := run_dir / name).exists():  # its later steps are about to be cut
            (shutil.copytree if path.is_dir() else shutil.copy)(path, kept / name)
    return kept
