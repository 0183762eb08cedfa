"""The settings that would shorten a step, and by how much. docs/report.md states the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megarl.config.load import validate
from megarl.errors import InputError
from megarl.report.run import Run
from megarl.report.step import Step, saved_by_doubling

# Shares of a step.
WORTHWHILE = 0.03  # a smaller saving is not mentioned
SUBSTANTIAL = 0.15  # such a saving on the same GPUs is preferred to more GPUs

_RARER = 4  # the factor by which saves are spaced out
_MORE_CALLS = 4  # the factor on reward.calls_in_flight


class Estimate(NamedTuple):
    """A step after a change."""

    seconds: float
    limit: str  # the part that then works all the time, if that costs some of the gain


@dataclass(frozen=True)
class Change:
    """A change of settings, and what to expect of it."""

    setting: str  # words for the command line
    helps: tuple[str, ...]  # with these bottlenecks
    estimate: Estimate
    needs: str = ""
    learning: str = ""  # how it changes what is learned, if it does
    more_gpus: bool = False

    @property
    def seconds(self) -> float:
        return self.estimate.seconds

    def is_free(self, step: Step) -> bool:
        """Whether it saves much on the same GPUs."""
        return not self.more_gpus and self.seconds <= (1 - SUBSTANTIAL) * step.total


def useful_changes(run: Run, step: Step, bottleneck: str) -> list[Change]:
    """The changes worth making, best first: those that help with the bottleneck, then free ones."""
    candidates = [_more_ranks(run, step), *_less_training(run, step), *_less_overhead(run, step)]
    if run.config.generates_samples:
        candidates += _faster_scoring(run, step)
        candidates += _more_calls(run, step)
        candidates.append(_more_overlap(run, step))
        if step.split:
            candidates.append(_more_engines(run, step))

    def priority(change: Change) -> tuple[bool, bool, float]:
        return bottleneck not in change.helps, not change.is_free(step), change.seconds

    longest = (1 - WORTHWHILE) * step.total
    useful = [
        change for change in candidates if change.seconds <= longest and _is_valid(run, change)
    ]
    return sorted(useful, key=priority)


def _is_valid(run: Run, change: Change) -> bool:
    overrides = [word for word in change.setting.split() if not word.startswith("-")]
    try:
        validate(run.config.model_dump(), overrides)
    except InputError:
        return False
    return True


def _estimate(
    step: Step,
    saved: float,
    trainer_saves: float = 0,
    engines_save: float = 0,
    handover_saves: float = 0,
    reward_speedup: int = 1,
) -> Estimate:
    """A step that is shorter by `saved`, but no shorter than the work of its busiest part."""
    trainer = step.trainer_busy - trainer_saves
    engines_blocked = step.handover - handover_saves if step.split else trainer
    loads = {
        "trainer": trainer,
        "engines": step.engine_work - engines_save + engines_blocked,
        "reward": step.reward_load / reward_speedup,
    }
    busiest = max(loads, key=loads.__getitem__)
    shortened = step.total - saved
    is_limit = loads[busiest] > shortened + WORTHWHILE * step.total
    seconds = min(max(shortened, loads[busiest]), step.total)
    return Estimate(seconds, busiest if is_limit else "")


def _more_ranks(run: Run, step: Step) -> Change:
    ranks = 2 * run.launch.ranks
    trainer_saves = step.training / 2
    engines_save = 0 if step.split else saved_by_doubling(run, step)  # a rank brings an engine
    return Change(
        f"--nproc={ranks}",
        helps=("trainer",) if step.split else ("trainer", "engines"),
        estimate=_estimate(step, trainer_saves + engines_save, trainer_saves, engines_save),
        needs=f"{ranks} ranks over all nodes, each with a GPU or free cores",
        more_gpus=True,
    )


def _less_training(run: Run, step: Step) -> Iterator[Change]:
    """Changes that spare the trainer a forward pass."""
    algorithm = run.config.algorithm
    rollout = run.config.rollout
    if run.config.memory.recompute == "full":  # `auto` recomputes only to fit
        saved = step.actor / 4  # of two forward passes and a backward pass that costs two
        yield Change(
            "memory.recompute=none",
            helps=("trainer",),
            estimate=_estimate(step, saved, trainer_saves=saved),
            needs="GPU memory to spare: ask megarl plan",
            more_gpus=True,
        )

    saved = step.old_logprobs
    note = "the old policy's log-probs are the engine's, with its rounding"
    if rollout.max_staleness:
        note += " and its older weights"
    elif algorithm.kl_in_reward:  # which still needs the first update's pass
        per_update = algorithm.prompts_per_update or rollout.prompts_per_step
        saved *= 1 - 1 / math.ceil(rollout.prompts_per_step / per_update)
    estimate = _estimate(step, saved, trainer_saves=saved)
    yield Change("algorithm.old_logprobs=engine", ("trainer",), estimate, learning=note)


def _less_overhead(run: Run, step: Step) -> Iterator[Change]:
    """Fewer saves, and fewer hand-overs."""
    every = run.config.run.save_every
    minutes = run.config.run.save_minutes
    settings = []
    if every:
        settings.append(f"run.save_every={_RARER * every}")
    if minutes and (not every or 60 * minutes < _RARER * every * step.total):
        settings.append(f"run.save_minutes={_RARER * minutes:g}")  # or the clock would come first
    if settings:
        saved = step.saving * (_RARER - 1) / _RARER
        yield Change(" ".join(settings), ("overhead",), _estimate(step, saved, trainer_saves=saved))

    if not run.config.rollout.replay:
        saved = step.handover / 2
        note = "half as many steps, each twice as large; the time is for today's number of prompts"
        yield Change(
            f"rollout.prompts_per_step={2 * run.config.rollout.prompts_per_step}",
            helps=("overhead",),
            estimate=_estimate(step, saved, trainer_saves=saved, handover_saves=saved),
            learning=note,
        )


def _faster_scoring(run: Run, step: Step) -> Iterator[Change]:
    """Twice the reward workers, or four times if that gains more."""
    rollout = run.config.rollout

    def estimate(factor: int) -> Estimate:
        saved = step.queued * (1 - 1 / factor)
        if not (step.split and rollout.max_staleness):
            saved = min(saved, step.queued_wait)
        return _estimate(step, saved, reward_speedup=factor)

    further_gain = estimate(2).seconds - estimate(4).seconds
    factor = 2 if further_gain < WORTHWHILE * step.total else 4
    workers = run.config.reward.workers
    nodes = run.config.reward.nodes
    if workers == "auto" and nodes == "local":
        pools = 1 if step.split else max(run.launch.ranks // rollout.tp, 1)
        workers = max(step.workers // pools, 1)
    if isinstance(workers, int):
        needs = "a free core for each, unless the reward mostly waits"
        yield Change(f"reward.workers={factor * workers}", ("reward",), estimate(factor), needs)
    elif isinstance(nodes, int):
        needs = "so many nodes in the Ray cluster"
        yield Change(f"reward.nodes={factor * nodes}", ("reward",), estimate(factor), needs)


def _calls_queue_up(run: Run, step: Step) -> bool:
    """Whether the rewards are async, and a step has more calls than may be in flight."""
    config = run.config
    batch = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    # Only plain functions count as the workers' load.
    is_async = not step.reward_load and not config.reward.model.path
    return is_async and step.queued_wait > 0 and config.reward.calls_in_flight < batch


def _more_calls(run: Run, step: Step) -> Iterator[Change]:
    """More async reward calls at once."""
    if not _calls_queue_up(run, step):
        return
    rollout = run.config.rollout
    limit = run.config.reward.calls_in_flight
    batch = rollout.prompts_per_step * rollout.samples_per_prompt
    calls = min(_MORE_CALLS * limit, batch)
    saved = step.queued_wait * (1 - math.ceil(batch / calls) / math.ceil(batch / limit))
    needs = "a server that takes so many calls at once"
    yield Change(f"reward.calls_in_flight={calls}", ("reward",), _estimate(step, saved), needs)


def _more_overlap(run: Run, step: Step) -> Change:
    """Lets generation run further ahead of training."""
    rollout = run.config.rollout
    bound = rollout.max_staleness
    new_bound = 2 * bound + 1 if bound or step.split else 2
    # A response has as many steps to finish as the bound allows, and one more.
    share_saved = 1 - (bound + 1) / (new_bound + 1)
    saved = step.total * share_saved
    helps: tuple[str, ...] = ("staleness bound", "longest response", "reward", "tools")
    if step.split:
        helps += ("trainer", "engines")
    else:
        waits = min(step.tail, step.engine_wait * share_saved) + step.reward_wait
        saved = min(waits, saved)

    if _calls_queue_up(run, step):  # they take as long, whenever they start
        saved = min(saved, step.total - step.queued_wait)

    batch = rollout.prompts_per_step * rollout.samples_per_prompt
    if bound and (rollout.samples_in_flight or batch) < batch:
        setting = f"rollout.samples_in_flight={2 * batch}"
        note = "samples get older, within the same bound"
    else:
        setting, note = _staleness_setting(run, new_bound)
    return Change(setting, helps, _estimate(step, saved), learning=note)


def _staleness_setting(run: Run, bound: int) -> tuple[str, str]:
    """The words that raise the staleness to `bound`, and what that does to learning."""
    algorithm = run.config.algorithm
    rollout = run.config.rollout
    setting = f"rollout.max_staleness={bound}"
    corrected = algorithm.importance.level != "none" or algorithm.old_logprobs == "engine"
    if not corrected and not rollout.max_staleness:
        # The level is spelled out, because the run's own command may set it to `none`.
        corrected = not rollout.truncated
        setting += f" algorithm.importance.level={'token' if corrected else 'none'}"
    subject = "the loss" if corrected else "nothing"
    return setting, f"samples may be {bound} step(s) old, and {subject} corrects for that"


def _more_engines(run: Run, step: Step) -> Change:
    saved = saved_by_doubling(run, step)
    return Change(
        f"rollout.gpus={2 * run.config.rollout.gpus}",
        helps=("engines",),
        estimate=_estimate(step, saved, engines_save=saved),
        needs="twice the engines' GPUs",
        more_gpus=True,
    )
