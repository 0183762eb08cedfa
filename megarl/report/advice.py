"""The bottleneck, and what each setting would save. docs/report.md states the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.config.load import validate
from megarl.errors import InputError
from megarl.report.run import Run
from megarl.report.step import Step, saved_by_doubling

BUSY = 0.8  # in a split run, a part that works for this share of the step is the limit
LONG_TAIL = 1 / 3  # of the wait for colocated engines
WORTHWHILE, FREE_ENOUGH = 0.03, 0.15  # shares of a step


@dataclass(frozen=True)
class Change:
    setting: str  # words for the command line
    helps: tuple[str, ...]  # with these bottlenecks
    seconds: float  # of a step after it
    limit: str  # the part that then works all the time, if that costs some of the gain
    needs: str = ""
    learning: str = ""  # how it changes what is learned, if it does
    more_gpus: bool = False

    def is_free(self, step: Step) -> bool:
        """Saves much on the same GPUs."""
        return not self.more_gpus and self.seconds <= (1 - FREE_ENOUGH) * step.total


def bottleneck(s: Step) -> tuple[str, str]:
    """Its name, and the evidence."""

    def share(seconds: float) -> str:
        return f"{min(seconds / s.total, 1):.0%} of a step"

    overhead = "Hand-over, packing, logs and saves take {}."
    if s.split:
        loads = {
            "trainer": s.trainer_busy,
            "engines": s.engine_work + s.handover,
            "reward": max(s.reward_load, s.reward_wait),
        }
        name, waits = max(loads, key=loads.__getitem__), share(s.engine_wait + s.reward_wait)
        if loads[name] < BUSY * s.total:
            idle = share(s.total - loads["engines"])
            return "staleness bound", (
                f"The trainer waits for {waits}, yet the engines lack work for {idle}."
            )
        if s.overhead > (loads | {"trainer": s.training, "engines": s.engine_work})[name]:
            return "overhead", overhead.format(share(s.overhead))
        subject = {"trainer": "It is", "engines": "They are", "reward": "Its workers are"}[name]
        waiting = f" The trainer waits for {waits}." * (name != "trainer")
        return name, f"{subject} busy for {share(loads[name])}.{waiting}"
    engines, evidence = "engines", f"It would take {s.engine_work / s.total:.0%} with full ones."
    if s.tail >= LONG_TAIL * s.engine_wait:
        engines = "longest response"
        evidence = f"They lose {s.tail / s.total:.0%} to running nearly empty."
    costs = {
        "trainer": (s.training, "Its forward and backward passes take {}."),
        engines: (s.engine_wait, "The wait for the engines takes {}. " + evidence),
        "reward": (s.reward_wait, "The trainer waits for rewards alone for {}."),
        "overhead": (s.overhead, overhead),
    }
    name = max(costs, key=lambda name: costs[name][0])
    return name, costs[name][1].format(share(costs[name][0]))


def changes(run: Run, s: Step) -> list[Change]:
    """The advice first, if any helps with the bottleneck. A good one that is free beats GPUs."""
    name = bottleneck(s)[0]

    def rank(c: Change) -> tuple[bool, bool, float]:
        return name not in c.helps, not c.is_free(s), c.seconds

    found = [*_trainer(run, s), *(_rollout(run, s) if run.config.generates_samples else [])]
    found = [c for c in found if c.seconds <= (1 - WORTHWHILE) * s.total and _accepted(run, c)]
    return sorted(found, key=rank)


def _accepted(run: Run, change: Change) -> bool:
    try:
        validate(run.config.model_dump(), [x for x in change.setting.split() if x[0] != "-"])
    except InputError:
        return False
    return True


def _after(s: Step, saved: float, **new: float) -> tuple[float, str]:
    """A step is shorter by `saved`, but never than the work of its busiest part."""
    parts = {"trainer": s.trainer_busy, "engines": s.engine_work, "reward": s.reward_load} | new
    handover = parts.pop("handover", s.handover)
    parts["engines"] += handover if s.split else parts["trainer"]
    busiest = max(parts, key=parts.__getitem__)
    binds = parts[busiest] > s.total - saved + WORTHWHILE * s.total
    return min(max(s.total - saved, parts[busiest]), s.total), busiest * binds


def _trainer(run: Run, s: Step) -> Iterator[Change]:
    config, algorithm, rollout = run.config, run.config.algorithm, run.config.rollout

    def saving(setting: str, helps: str, seconds: float, note: str = "", **new: float) -> Change:
        after = _after(s, seconds, trainer=s.trainer_busy - seconds, **new)
        return Change(setting, (helps,), *after, learning=note)

    ranks, half = 2 * run.launch.ranks, s.training / 2
    engines = 0 if s.split else saved_by_doubling(run, s)  # each new rank brings an engine
    after = _after(
        s, half + engines, trainer=s.trainer_busy - half, engines=s.engine_work - engines
    )
    helps = ("trainer",) if s.split else ("trainer", "engines")
    needs = f"{ranks} ranks over all nodes, each with a GPU or free cores"
    yield Change(f"--nproc={ranks}", helps, *after, needs, more_gpus=True)
    if config.memory.recompute == "full":  # one pass of four; `auto` takes it only to fit
        change = saving("memory.recompute=none", "trainer", s.actor / 4)
        yield replace(change, needs="GPU memory to spare: ask megarl plan", more_gpus=True)
    # A KL in the reward keeps the first update's pass, unless its samples are stale.
    updates = -(-rollout.prompts_per_step // (algorithm.prompts_per_update or 2**53))
    kept = 1 / updates if algorithm.kl_in_reward and not rollout.max_staleness else 0
    lag = " and its older weights" * bool(rollout.max_staleness)
    note = f"the old policy's log-probs are the engine's, with its rounding{lag}"
    yield saving("algorithm.old_logprobs=engine", "trainer", s.old_logprobs * (1 - kept), note)
    every, minutes = config.run.save_every, config.run.save_minutes
    saves = [f"run.save_every={4 * every}"] if every else []
    if minutes and (not every or 60 * minutes < 4 * every * s.total):  # the clock would come first
        saves.append(f"run.save_minutes={4 * minutes:g}")
    if saves:
        yield saving(" ".join(saves), "overhead", s.saving * 3 / 4)
    if not rollout.replay:
        note = "half as many steps, each twice as large; the time is for today's number of prompts"
        setting = f"rollout.prompts_per_step={2 * rollout.prompts_per_step}"
        yield saving(setting, "overhead", s.handover / 2, note, handover=s.handover / 2)


def _rollout(run: Run, s: Step) -> Iterator[Change]:
    rollout, workers, nodes = run.config.rollout, run.config.reward.workers, run.config.reward.nodes
    bound = rollout.max_staleness

    def scoring(times: int) -> tuple[float, str]:
        saved = s.queued * (1 - 1 / times)
        saved = saved if s.split and bound else min(saved, s.queued_wait)
        return _after(s, saved, reward=s.reward_load / times)

    times = 2 if scoring(2)[0] - scoring(4)[0] < WORTHWHILE * s.total else 4
    if workers == "auto" and nodes == "local":
        workers = max(s.workers // (1 if s.split else max(run.launch.ranks // rollout.tp, 1)), 1)
    if isinstance(workers, int):
        needs = "a free core for each, unless the reward mostly waits"
        yield Change(f"reward.workers={times * workers}", ("reward",), *scoring(times), needs)
    elif isinstance(nodes, int):
        needs = "so many nodes in the Ray cluster"
        yield Change(f"reward.nodes={times * nodes}", ("reward",), *scoring(times), needs)

    # A response has as many steps to finish as the bound allows, and one more.
    new = 2 * bound + 1 if bound or s.split else 2
    shorter = 1 - (bound + 1) / (new + 1)
    waits = s.total if s.split else min(s.tail, s.engine_wait * shorter) + s.reward_wait
    after = _after(s, min(waits, s.total * shorter))
    helps = ("staleness bound", "longest response", "reward", *["trainer", "engines"] * s.split)
    batch = rollout.prompts_per_step * rollout.samples_per_prompt
    if bound and (rollout.samples_in_flight or batch) < batch:
        note = "samples get older, within the same bound"
        yield Change(f"rollout.samples_in_flight={2 * batch}", helps, *after, learning=note)
    else:
        setting, note = _staler(run, new)
        yield Change(setting, helps, *after, learning=note)

    if s.split:
        saved = saved_by_doubling(run, s)
        after = _after(s, saved, engines=s.engine_work - saved)
        setting, needs = f"rollout.gpus={2 * rollout.gpus}", "twice the engines' GPUs"
        yield Change(setting, ("engines",), *after, needs, more_gpus=True)


def _staler(run: Run, bound: int) -> tuple[str, str]:
    """The level is spelled out, because the run's own command may set it to `none`."""
    algorithm, rollout = run.config.algorithm, run.config.rollout
    setting = f"rollout.max_staleness={bound}"
    corrected = algorithm.importance.level != "none" or algorithm.old_logprobs == "engine"
    if not (corrected or rollout.max_staleness):
        corrected = not rollout.truncated
        setting += f" algorithm.importance.level={'token' if corrected else 'none'}"
    subject = "the loss" if corrected else "nothing"
    return setting, f"samples may be {bound} step(s) old, and {subject} corrects for that"
