"""The layouts that a plan may choose from."""

import math
from dataclasses import replace
from itertools import product

from megarl.cluster.layout import Layout
from megarl.memory.hardware import Hardware
from megarl.memory.workload import Workload
from megarl.models.splits import layout_works


def open_layouts(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> list[Layout]:
    """All that have the `fixed` sizes. Unless they are fixed, both kinds of TP stay in a node."""
    gpus, sp = hardware.gpus, work.config.parallel.sequence_parallel is not False
    sizes = _divisors(gpus)
    usual = {"tp": _divisors(math.gcd(gpus, hardware.local)), "pp": sizes, "vpp": [1], "cp": sizes}
    axes = product(*([fixed[axis]] if axis in fixed else usual[axis] for axis in usual))
    trainers = (
        Layout(gpus, tp, pp, vpp, cp, sp and tp > 1)
        for tp, pp, vpp, cp in axes
        if gpus % (tp * pp * cp) == 0
    )
    pairs = product((x for x in trainers if _works(work, x)), engine_sizes(work, hardware, fixed))
    return [replace(x, engine_tp=tp, engine_gpus=work.config.rollout.gpus) for x, tp in pairs]


def engine_sizes(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> list[int]:
    ranks = work.config.rollout.gpus or hardware.gpus
    sizes = [1] if work.embedded else _divisors(min(ranks, hardware.per_node))
    sizes = [fixed["engine_tp"]] if "engine_tp" in fixed else sizes
    return [tp for tp in sizes if _works(work, Layout(ranks, engine_tp=tp))]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _works(work: Workload, layout: Layout) -> bool:
    return all(layout_works(layout, spec) for spec in work.roles.values())
