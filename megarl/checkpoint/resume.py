"""Which checkpoint a run goes on from, and what it moves out of the way."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

from megarl.checkpoint.folder import Checkpoint, Team, choose, list_steps, newest_whole
from megarl.checkpoint.identity import AFRESH, differences, prompt_count
from megarl.checkpoint.state import State, saved_config
from megarl.cluster.status import restarted
from megarl.cluster.world import World
from megarl.errors import InputError
from megarl.job import Job
from megarl.monitor.console import warn
from megarl.monitor.run_dir import OUTPUTS


def find_start(job: Job, experiment: State, world: World) -> tuple[Job, Checkpoint | None]:
    """The checkpoint to resume, if any, and the job with notes on what differs from its run."""
    checkpoint, damage = _find_checkpoint(job, world)
    if world.rank == 0:
        for sentence in damage:
            warn(f"{sentence}. It stays where it is, and is passed over.")
    if not checkpoint:
        if damage:
            raise InputError(f"No checkpoint in {job.run_dir} is whole. Restore one, {AFRESH}.")
        return job, None
    notes = world.from_first(lambda: list(differences(job, experiment, checkpoint)))
    job = replace(job, notes=[*job.notes, *notes])
    return _continued(job, checkpoint), checkpoint


def _find_checkpoint(job: Job, world: World) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint that `run.resume` means, and a sentence on each damaged one passed over."""
    resume = job.config.run.resume
    team = Team(world.rank, world.size, world.gather, world.pulse.tick)
    if resume or any(world.gather(restarted())):
        newest, damage = newest_whole(job.run_dir / "checkpoints", team)
        # A path or `false` says how a run starts. After a requeue, its own checkpoints count.
        if resume == "auto" or (newest and _saved_resume_setting(newest) == resume):
            return newest, damage
    if resume:
        return choose(Path(resume), team=team)
    return None, []


def _continued(job: Job, checkpoint: Checkpoint) -> Job:
    """The job with its steps and epochs counted so that no prompt is lost or repeated."""
    state = checkpoint.state
    saved = saved_config(state)
    prompts_per_step = job.config.rollout.prompts_per_step

    # Steps have had one size since the origin. A short step or a new size moves it.
    origin = tuple(state["origin"])
    origin_step, origin_prompts = origin
    trained = state["trainer"]["prompts"]["trained"]
    had_short_step = trained < origin_prompts + (checkpoint.step - origin_step) * prompts_per_step
    if had_short_step or saved.rollout.prompts_per_step != prompts_per_step:
        origin = (checkpoint.step, trained)

    drops_last = saved.data.drop_last and job.config.data.drop_last
    has_same_count = prompt_count(state) == len(job.train)
    kept_epoch = state["epoch"] if drops_last and has_same_count else 0
    return replace(job, origin=origin, kept_epoch=kept_epoch)


def _saved_resume_setting(checkpoint: Checkpoint) -> object:
    """`run.resume` of the command that wrote the checkpoint."""
    return saved_config(checkpoint.state).run.resume


def set_aside(job: Job, start: Checkpoint | None) -> Path | None:
    """Moves another run's files, or the checkpoints past a named one, into `earlier/N`.

    It returns that folder, if anything was in the way.
    """
    run_dir = job.run_dir
    root = run_dir / "checkpoints"
    if start is None or not start.lies_in(root):
        outputs = [run_dir / name for name in OUTPUTS]
        return _move_to_earlier(run_dir, [path for path in outputs if path.exists()])
    if job.config.run.resume in ("auto", _saved_resume_setting(start)):
        return None

    later = [folder.path for folder in list_steps(root) if folder.step > start.step]
    earlier = _move_to_earlier(run_dir, later)
    if earlier:
        _copy_logs(run_dir, earlier)  # their later steps are about to be cut
    return earlier


def _move_to_earlier(run_dir: Path, paths: list[Path]) -> Path | None:
    """Moves the paths into a new `earlier/N`, if there are any, and returns that folder."""
    if not paths:
        return None
    candidates = (run_dir / f"earlier/{number}" for number in itertools.count(1))
    earlier = next(folder for folder in candidates if not folder.exists())
    for path in paths:
        target = earlier / path.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return earlier


def _copy_logs(run_dir: Path, target: Path) -> None:
    """Copies all of a run's outputs but its checkpoints."""
    for name in OUTPUTS:
        if name == "checkpoints":
            continue
        if (run_dir / name).is_dir():
            shutil.copytree(run_dir / name, target / name)
        elif (run_dir / name).exists():
            shutil.copy(run_dir / name, target / name)
