"""How many of the GPUs the engines should have to themselves, if any."""

import math
from contextlib import suppress
from dataclasses import replace

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.memory import cost
from megarl.memory.hardware import Hardware
from megarl.memory.layouts import engine_sizes, open_layouts
from megarl.memory.plan import Plan, choose, engine_alone
from megarl.memory.setup import Packing
from megarl.memory.workload import Workload
from megarl.models.splits import check_layout

SHARES = 16  # of many GPUs, the engines get about sixteenths


def placements(work: Workload, everything: Hardware, fixed: dict[str, int]) -> list[Plan]:
    """`everything` has the engines' GPUs too.

    With staleness and no `rollout.gpus`, of those that fit: the fastest two, and colocated.
    """
    settings = work.config.rollout
    if settings.gpus >= everything.gpus:
        raise InputError(
            f"rollout.gpus={settings.gpus} leaves none of --gpus {everything.gpus} to train on: "
            "that counts both trainers and engines."
        )
    if not work.staleness or "gpus" in settings.model_fields_set:
        return [_plan(work, everything, fixed, settings.gpus)]
    unit = 1 << max((everything.gpus // SHARES).bit_length() - 1, 0)
    counts = [n for n in range(unit, everything.gpus, unit) if n % settings.tp == 0]
    bounds = {0: 0.0} | {n: _bound(*_divided(work, everything, n), fixed) for n in counts}
    plans: list[Plan] = []
    for engines in sorted(bounds, key=bounds.__getitem__):
        if bounds[engines] >= (plans[1].elapsed if plans[1:] else math.inf):
            break
        with suppress(InputError):  # what the user fixed doesn't suit this placement
            if (plan := _plan(work, everything, fixed, engines)).fits:
                plans = sorted([*plans, plan], key=lambda plan: plan.elapsed)
    if plans:
        return [plan for n, plan in enumerate(plans) if n < 2 or not plan.setup.split]
    for engines in (0, *counts):  # one that is refused for its memory, and not for its layout
        with suppress(InputError):
            return [_plan(work, everything, fixed, engines)]
    return [_plan(work, everything, fixed, 0)]


def _divided(work: Workload, everything: Hardware, engines: int) -> tuple[Workload, Hardware]:
    config = work.config.replace(rollout={"gpus": engines})
    return replace(work, config=config), replace(everything, gpus=everything.gpus - engines)


def _plan(work: Workload, everything: Hardware, fixed: dict[str, int], engines: int) -> Plan:
    work, hardware = _divided(work, everything, engines)
    if not (layouts := open_layouts(work, hardware, fixed)):
        for spec in work.roles.values():
            check_layout(Layout.of(work.config, hardware.gpus), spec)
    return choose(work, hardware, layouts)


def _bound(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> float:
    """No plan of this split beats trainers that divide one GPU's best time evenly."""
    whole = [cost.passes(work, hardware, Layout(), s, Packing(2**40, "none")) for s in work.stages]
    ideal = [cost.Cost(each.seconds / hardware.gpus) for each in whole]
    setups = (engine_alone(work, hardware, tp) for tp in engine_sizes(work, hardware, fixed))
    return min(
        (
            sum(cost.step(setup, *pair).seconds for pair in zip(work.stages, ideal, strict=True))
            for setup in filter(None, setups)
        ),
        default=math.inf,
    )
