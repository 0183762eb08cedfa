"""Names the part that limits a step, with the evidence."""

from typing import NamedTuple

from megarl.report.step import Step

BUSY = 0.8  # in a split run, a part that works for this share of the step is the limit
LONG_TAIL = 1 / 3  # of the wait for colocated engines
SLOW_TOOLS = 0.5  # of an episode's time


class Bottleneck(NamedTuple):
    name: str
    evidence: str


def find_bottleneck(step: Step) -> Bottleneck:
    found = _busiest_part(step) if step.split else _longest_part(step)
    # An episode counts as the engines' work for as long as it lasts.
    if found.name in ("engines", "longest response") and step.tool_share >= SLOW_TOOLS:
        evidence = (
            f"The wait for episodes takes {_share(step, step.engine_wait)}. They spend "
            f"{step.tool_share:.0%} of their time on tools and environments, most of it in "
            f"{step.slowest_tool}."
        )
        return Bottleneck("tools", evidence)
    return found


def _busiest_part(step: Step) -> Bottleneck:
    """The bottleneck of a split run, whose parts work at the same time."""
    reward_load = max(step.reward_load, step.reward_wait)
    loads = {
        "trainer": step.trainer_busy,
        "engines": step.engine_work + step.handover,
        "reward": reward_load,
    }
    name = max(loads, key=loads.__getitem__)
    waits = _share(step, step.engine_wait + step.reward_wait)
    if loads[name] < BUSY * step.total:
        idle = _share(step, step.total - loads["engines"])
        evidence = f"The trainer waits for {waits}, yet the engines lack work for {idle}."
        return Bottleneck("staleness bound", evidence)
    own_work = {"trainer": step.training, "engines": step.engine_work, "reward": reward_load}
    if step.overhead > own_work[name]:
        return _overhead(step)
    busy = _share(step, loads[name])
    if name == "trainer":
        return Bottleneck(name, f"It is busy for {busy}.")
    subject = "They" if name == "engines" else "Its workers"
    return Bottleneck(name, f"{subject} are busy for {busy}. The trainer waits for {waits}.")


def _longest_part(step: Step) -> Bottleneck:
    """The bottleneck of a colocated run, whose parts take turns."""
    longest = max(step.training, step.engine_wait, step.reward_wait, step.overhead)
    share = _share(step, longest)
    if longest == step.training:
        return Bottleneck("trainer", f"Its forward and backward passes take {share}.")
    if longest == step.engine_wait:
        wait = f"The wait for the engines takes {share}."
        if step.tail >= LONG_TAIL * step.engine_wait:
            loss = f"They lose {step.tail / step.total:.0%} to running nearly empty."
            return Bottleneck("longest response", f"{wait} {loss}")
        if_full = f"It would take {step.engine_work / step.total:.0%} with full ones."
        return Bottleneck("engines", f"{wait} {if_full}")
    if longest == step.reward_wait:
        return Bottleneck("reward", f"The trainer waits for rewards alone for {share}.")
    return _overhead(step)


def _overhead(step: Step) -> Bottleneck:
    share = _share(step, step.overhead)
    return Bottleneck("overhead", f"Hand-over, packing, logs and saves take {share}.")


def _share(step: Step, seconds: float) -> str:
    return f"{min(seconds / step.total, 1):.0%} of a step"
