"""Which checkpoint a run goes on from, and what it moves out of the way."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

from megarl.checkpoint.folder import Checkpoint, Team, choose, listed, newest_whole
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
    wanted = job.config.run.resume
    team = Team(world.rank, world.size, world.gather, world.pulse.tick)
    found = None
    damage: list[str] = []
    if wanted or any(world.gather(restarted())):
        found, damage = newest_whole(job.run_dir / "checkpoints", team)
    # Other values say how a run starts. After a requeue, its own checkpoints count.
    if wanted != "auto" and not (found and _came_from(found) == wanted):
        found, damage = choose(Path(wanted), team=team) if wanted else (None, [])
    for sentence in damage if world.rank == 0 else ():
        warn(f"{sentence}. It stays where it is, and is passed over.")
    if not found:
        if damage:
            raise InputError(f"No checkpoint in {job.run_dir} is whole. Restore one, {AFRESH}.")
        return job, None
    notes = world.from_first(lambda: list(differences(job, experiment, found)))
    return _continued(replace(job, notes=[*job.notes, *notes]), found), found


def _continued(job: Job, checkpoint: Checkpoint) -> Job:
    """Counts steps and epochs so that no prompt is lost or repeated."""
    state = checkpoint.state
    then = saved_config(state)
    size = job.config.rollout.prompts_per_step
    origin = tuple(state["origin"])
    trained = state["trainer"]["prompts"]["trained"]
    short = trained < origin[1] + (checkpoint.step - origin[0]) * size  # as a run's last step is
    if short or then.rollout.prompts_per_step != size:
        origin = (checkpoint.step, trained)
    drops = then.data.drop_last and job.config.data.drop_last
    same_count = prompt_count(state) == len(job.train)
    return replace(job, origin=origin, kept_epoch=state["epoch"] if drops and same_count else 0)


def _came_from(checkpoint: Checkpoint) -> object:
    return saved_config(checkpoint.state).run.resume


def set_aside(job: Job, start: Checkpoint | None) -> Path | None:
    """Moves another run's files, or the checkpoints past a named one, into `earlier/N`."""
    run_dir = job.run_dir
    root = run_dir / "checkpoints"
    is_own = start is not None and start.lies_in(root)
    if start is None or not is_own:
        old = [run_dir / name for name in OUTPUTS if (run_dir / name).exists()]
    elif job.config.run.resume not in ("auto", _came_from(start)):
        old = [path for step, path in listed(root) if step > start.step]
    else:
        old = []
    if not old:
        return None
    places = (run_dir / f"earlier/{number}" for number in itertools.count(1))
    kept = next(place for place in places if not place.exists())
    for path in old:
        target = kept / path.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    for name in OUTPUTS[1:] if is_own else ():  # their later steps are about to be cut
        if (run_dir / name).is_dir():
            shutil.copytree(run_dir / name, kept / name)
        elif (run_dir / name).exists():
            shutil.copy(run_dir / name, kept / name)
    return kept
