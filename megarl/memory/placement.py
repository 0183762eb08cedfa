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
from megarl.models.adapters import check_stages
from megarl.models.splits import check_layout

SHARES = 16  # of many GPUs, the engines get about sixteenths


def placements(work: Workload, everything: Hardware, fixed: dict[str, int]) -> list[Plan]:
    """The plans to show, fastest first. `everything` has the engines' GPUs too.

    That is one plan, unless the run has staleness and leaves `rollout.gpus` open. Then, of the
    placements that fit, it is the fastest two and the colocated one.
    """
    settings = work.config.rollout
    if settings.gpus >= everything.gpus:
        raise InputError(
            f"rollout.gpus={settings.gpus} leaves none of --gpus {everything.gpus} to train on: "
            "that counts both trainers and engines."
        )
    if not work.staleness or "gpus" in settings.model_fields_set:
        return [_plan(work, everything, fixed, settings.gpus)]

    # A power of two, near that share of the GPUs.
    unit = 2 ** max((everything.gpus // SHARES).bit_length() - 1, 0)
    counts = [n for n in range(unit, everything.gpus, unit) if n % settings.tp == 0]
    plans = _fastest_plans(work, everything, fixed, counts)
    if plans:
        return plans[:2] + [plan for plan in plans[2:] if not plan.setup.split]
    for engines in (0, *counts):  # one that is refused for its memory, and not for its layout
        with suppress(InputError):
            return [_plan(work, everything, fixed, engines)]
    return [_plan(work, everything, fixed, 0)]


def _fastest_plans(
    work: Workload, everything: Hardware, fixed: dict[str, int], engine_counts: list[int]
) -> list[Plan]:
    """Plans that fit, fastest first. Splits that can't be among the fastest two aren't tried."""
    bounds = {0: 0.0}  # so the colocated placement is always tried
    for engines in engine_counts:
        bounds[engines] = _lower_bound(*_divided(work, everything, engines), fixed)
    plans: list[Plan] = []
    for engines in sorted(bounds, key=lambda engines: bounds[engines]):
        second_best = plans[1].elapsed if len(plans) > 1 else math.inf
        if bounds[engines] >= second_best:
            break
        with suppress(InputError):  # what the user fixed doesn't suit this placement
            plan = _plan(work, everything, fixed, engines)
            if plan.fits:
                plans.append(plan)
                plans.sort(key=lambda plan: plan.elapsed)
    return plans


def _divided(work: Workload, everything: Hardware, engines: int) -> tuple[Workload, Hardware]:
    """The run with so many GPUs for its engines, and the hardware that is left for training."""
    config = work.config.replace(rollout={"gpus": engines})
    return replace(work, config=config), replace(everything, gpus=everything.gpus - engines)


def _plan(work: Workload, everything: Hardware, fixed: dict[str, int], engines: int) -> Plan:
    work, hardware = _divided(work, everything, engines)
    layouts = open_layouts(work, hardware, fixed)
    if not layouts:  # the checks say why
        given = Layout.of(work.config, hardware.gpus)
        for spec in work.roles.values():
            check_layout(given, spec)
        for role, layers in work.adapted_layers.items():
            check_stages(layers, work.roles[role], given)
    return choose(work, hardware, layouts)


def _lower_bound(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> float:
    """The seconds of this split if its trainers divided one GPU's best time evenly."""
    unlimited = Packing(2**40, "none")
    ideal = []
    for stage in work.stages:
        one_gpu = cost.passes(work, hardware, Layout(), stage, unlimited)
        ideal.append((stage, cost.Cost(one_gpu.seconds / hardware.gpus)))

    bound = math.inf
    for tp in engine_sizes(work, hardware, fixed):
        setup = engine_alone(work, hardware, tp)
        if setup:
            seconds = sum(cost.step(setup, stage, training).seconds for stage, training in ideal)
            bound = min(bound, seconds)
    return bound
