"""The layouts that a plan may choose from."""

import math
from dataclasses import replace
from itertools import product

from megarl.cluster.layout import Layout
from megarl.memory.hardware import Hardware
from megarl.memory.parameters import parameters
from megarl.memory.workload import Workload
from megarl.models.adapters import idle_stages
from megarl.models.fp8 import unaligned_width
from megarl.models.splits import layout_for, layout_works


def open_layouts(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> list[Layout]:
    """The layouts that have the `fixed` sizes. Unless fixed, the trainer's TP stays in a node."""
    gpus = hardware.gpus
    within_node = _divisors(math.gcd(gpus, hardware.local))
    has_experts = work.spec.router is not None
    usual = {
        "tp": within_node,
        "pp": _divisors(gpus),
        "vpp": [1],
        "cp": _divisors(gpus),
        "ep": _divisors(gpus) if has_experts else [1],
        "etp": within_node if has_experts else [1],
    }
    choices = [[fixed[axis]] if axis in fixed else sizes for axis, sizes in usual.items()]
    splits_sequences = work.config.parallel.sequence_parallel is not False
    engine_tps = engine_sizes(work, hardware, fixed)

    layouts = []
    rollout = work.config.rollout
    for tp, pp, vpp, cp, ep, etp in product(*choices):
        if gpus % (tp * pp * cp) or gpus % (ep * etp * pp):
            continue
        trainer = Layout(gpus, tp, pp, vpp, cp, splits_sequences and tp > 1, ep=ep, etp=etp)
        if _works(work, trainer):
            trainer = replace(trainer, engine_gpus=rollout.gpus, engine_ep=rollout.expert_parallel)
            layouts += [replace(trainer, engine_tp=engine_tp) for engine_tp in engine_tps]
    return layouts


def engine_sizes(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> list[int]:
    """The sizes of tensor parallelism that an engine may have."""
    ranks = work.config.rollout.gpus or hardware.gpus
    if "engine_tp" in fixed:
        sizes = [fixed["engine_tp"]]
    elif work.embedded:
        sizes = [1]
    else:
        sizes = _replica_sizes(work, hardware, ranks)
    engine = Layout(ranks, engine_ep=work.config.rollout.expert_parallel)
    if engine.engine_ep and work.spec.router is None:
        return []
    return [tp for tp in sizes if _works(work, replace(engine, engine_tp=tp))]


def _replica_sizes(work: Workload, hardware: Hardware, ranks: int) -> list[int]:
    """Those within a node, and the two smallest larger ones if the weights fill half a node."""
    node = hardware.per_node
    within = _divisors(min(ranks, node))
    fewest = parameters(work.spec) * work.size / hardware.gpu_bytes
    if fewest <= node / 2 or work.config.rollout.gpus:  # a split run's replica can't span nodes
        return within
    across = [tp for tp in _divisors(ranks) if tp > max(fewest, node) and tp % node == 0][:2]
    return across if across and fewest > node else within + across


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _works(work: Workload, layout: Layout) -> bool:
    config = work.config
    if config.model.fp8 and unaligned_width(work.spec, layout.tp):
        return False
    if config.rollout.fp8 and not work.embedded and unaligned_width(work.spec, layout.engine_tp):
        return False
    for role, layers in work.adapted_layers.items():
        if idle_stages(layers, work.roles[role], layout):
            return False
    teachers = config.teacher.roles
    return all(
        layout_works(layout_for(spec, layout) if role in teachers else layout, spec)
        for role, spec in work.roles.items()
    )
