"""The bottleneck, and what each setting would save. docs/report.md states the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.report.run import Run
from megarl.report.step import Step

BUSY = 0.8  # in a split run, a part that works for this share of the step is the limit
WORTHWHILE, FREE_ENOUGH = 0.03, 0.15  # shares of a step
_STALE = "samples may be {} step(s) old; algorithm.importance.level=token corrects for that"


@dataclass(frozen=True)
class Change:
    setting: str
    helps: tuple[str, ...]  # with these bottlenecks
    seconds: float  # of a step after it
    limit: str  # the part that then works all the time, if that costs some of the gain
    needs: str = ""
    learning: str = ""  # how it changes what is learned, if it does
    more_gpus: bool = False


def bottleneck(s: Step) -> tuple[str, str]:
    """Its name, and the evidence."""

    def share(seconds: float) -> str:
        return f"{min(seconds / s.total, 1):.0%} of a step"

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
        subject = {"trainer": "It is", "engines": "They are", "reward": "Its workers are"}[name]
        waiting = f" The trainer waits for {waits}." * (name != "trainer")
        return name, f"{subject} busy for {share(loads[name])}.{waiting}"
    costs = {
        "trainer": (s.training, "Its forward and backward passes take {}."),
        "engines": (s.engine_work, "Generating takes {}, even with full engines."),
        "reward": (s.reward_wait, "The trainer waits for rewards alone for {}."),
        "longest response": (s.tail, "Nearly empty engines lose {} to the last responses."),
        "overhead": (s.handover + s.other, "Hand-over, packing, logs and saves take {}."),
    }
    name = max(costs, key=lambda name: costs[name][0])
    return name, costs[name][1].format(share(costs[name][0]))


def changes(run: Run, s: Step) -> list[Change]:
    """The advice first, if any helps with the bottleneck. A good one that is free beats GPUs."""
    name = bottleneck(s)[0]

    def rank(c: Change) -> tuple[bool, bool, float]:
        free = not c.more_gpus and c.seconds <= (1 - FREE_ENOUGH) * s.total
        return name not in c.helps, not free, c.seconds

    found = [*_trainer(run, s), *([] if run.config.rollout.replay else _rollout(run, s))]
    return sorted((c for c in found if c.seconds <= (1 - WORTHWHILE) * s.total), key=rank)


def _after(s: Step, saved: float, **new: float) -> tuple[float, str]:
    """A step is shorter by `saved`, but never than the work of its busiest part."""
    parts = {"trainer": s.trainer_busy, "engines": s.engine_work, "reward": s.reward_load} | new
    parts["engines"] += s.handover if s.split else parts["trainer"]
    busiest = max(parts, key=parts.__getitem__)
    binds = parts[busiest] > s.total - saved + WORTHWHILE * s.total
    return min(max(s.total - saved, parts[busiest]), s.total), busiest * binds


def _trainer(run: Run, s: Step) -> Iterator[Change]:
    config = run.config

    def saving(setting: str, helps: str, seconds: float, **notes: str) -> Change:
        after = _after(s, seconds, trainer=s.trainer_busy - seconds)
        return Change(setting, (helps,), *after, notes.get("needs", ""), notes.get("learning", ""))

    ranks = saving(f"--nproc={2 * run.launch.ranks}", "trainer", s.training / 2)
    ranks = replace(ranks, needs="twice the ranks, each with a GPU or free cores", more_gpus=True)
    if not s.split:  # each new rank brings an engine
        trainer, engines = s.trainer_busy - s.training / 2, s.engine_work / 2
        after = _after(s, s.training / 2 + engines, trainer=trainer, engines=engines)
        ranks = replace(ranks, helps=("trainer", "engines"), seconds=after[0], limit=after[1])
    yield ranks
    if config.memory.recompute == "full":  # one pass of four
        needs = "GPU memory: ask megarl plan"
        yield saving("memory.recompute=none", "trainer", s.actor / 4, needs=needs)
    algorithm, rollout = config.algorithm, config.rollout
    if algorithm.importance.level == "none" and not rollout.truncated:
        lag = " and its older weights" * bool(rollout.max_staleness)
        note = f"the old policy's log-probs are the engine's, with its rounding{lag}"
        yield saving("algorithm.old_logprobs=engine", "trainer", s.old_logprobs, learning=note)
    if every := config.run.save_every:
        yield saving(f"run.save_every={4 * every}", "overhead", s.saving * 3 / 4)
    if not rollout.replay:
        note = "half as many steps, each twice as large; the time is for today's number of prompts"
        setting = f"rollout.prompts_per_step={2 * rollout.prompts_per_step}"
        yield saving(setting, "overhead", s.handover / 2, learning=note)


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
    waits = min(s.tail, s.engine_wait * shorter) + s.reward_wait
    after = _after(s, s.total * shorter if s.split else waits)
    helps = ("staleness bound", "longest response", "reward", *["trainer", "engines"] * s.split)
    flight = rollout.samples_in_flight or 0
    batch = rollout.prompts_per_step * rollout.samples_per_prompt
    if bound and 0 < flight < batch:
        yield Change(f"rollout.samples_in_flight={2 * batch}", helps, *after)
    elif bound or not (rollout.truncated or run.config.algorithm.old_logprobs == "engine"):
        yield Change(f"rollout.max_staleness={new}", helps, *after, learning=_STALE.format(new))

    if s.split:
        after = _after(s, s.engine_work / 2, engines=s.engine_work / 2)
        setting, needs = f"rollout.gpus={2 * rollout.gpus}", "twice the engines' GPUs"
        yield Change(setting, ("engines",), *after, needs, more_gpus=True)
