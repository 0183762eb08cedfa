"""The fastest setting that fits, among those that the user left open."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

from megarl.cluster.layout import Layout
from megarl.config.memory import OFFLOADABLE
from megarl.config.schema import Stage
from megarl.errors import InputError
from megarl.memory import cost
from megarl.memory.footprint import (
    Parts,
    engine_gpu,
    engine_host,
    gpu_phases,
    host_parts,
    parameters,
    total,
)
from megarl.memory.hardware import GIB, Hardware
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import EMBEDDED_CACHE, Workload

RANK_TOKENS = (16384, 12288, 8192, 4096, 2048)  # in a pack, for each CP rank
RECOMPUTE = ("none", "selective", "full")
LEAN_LAYOUTS = 8  # if none of the most promising fits, the rest are not tried


@dataclass(frozen=True)
class Plan:
    setup: Setup
    packings: list[Packing]  # of each length stage

    @cached_property
    def gpu(self) -> list[dict[str, Parts]]:
        """For each stage."""
        pairs = zip(self.setup.work.stages, self.packings, strict=True)
        return [gpu_phases(self.setup, stage, packing) for stage, packing in pairs]

    @cached_property
    def host(self) -> Parts:
        trainers = (host_parts(self.setup, stage) for stage in self.setup.work.stages)
        return max(*trainers, engine_host(self.setup), key=total)

    @cached_property
    def training(self) -> list[cost.Cost]:
        """The passes of a step in each stage."""
        pairs = zip(self.setup.work.stages, self.packings, strict=True)
        return [_passes(self.setup, stage, packing) for stage, packing in pairs]

    @cached_property
    def costs(self) -> list[cost.Cost]:
        """Of a step in each stage."""
        pairs = zip(self.setup.work.stages, self.training, strict=True)
        return [cost.step(self.setup, stage, training) for stage, training in pairs]

    @property
    def elapsed(self) -> float:
        return sum(each.seconds for each in self.costs)

    @cached_property
    def seconds(self) -> float:
        """Of work, as if none overlapped: so in a split run each side is as fast as it can be."""
        setup = self.setup
        generating = sum(cost.generation(setup, stage).seconds for stage in setup.work.stages)
        training = sum(each.seconds for each in self.training) if setup.work.train else 0
        return generating + _hand_overs(setup) + training

    @property
    def peak(self) -> tuple[str, Parts]:
        """The fullest phase."""
        return max((x for phases in self.gpu for x in phases.items()), key=lambda x: total(x[1]))

    @property
    def gpu_load(self) -> float:
        """What it needs, over what it may take."""
        return total(self.peak[1]) / self.setup.room

    @property
    def host_load(self) -> float:
        return total(self.host) / (self.setup.hardware.host_bytes or math.inf)

    @property
    def fits(self) -> bool:
        return self.host_load <= 1 and self.gpu_load <= 1

    def memory_settings(self) -> dict[str, Any]:
        """A setting that differs between stages stays `auto`."""
        setup = self.setup
        tokens, recompute = (
            values[0] if len(set(values)) == 1 else "auto"
            for values in zip(*self.packings, strict=True)
        )
        settings = {
            "tokens_per_microbatch": tokens,
            "recompute": recompute,
            "offload": [part for part in OFFLOADABLE if part in setup.offload] or "none",
            "optimizer_step": "host" if setup.host_step else "gpu",
            "engine_sleep": setup.sleep,
        }
        return settings | ({"kv_cache_gib": setup.kv_bytes / GIB} if setup.kv_bytes else {})


def choose(work: Workload, hardware: Hardware, layouts: Sequence[Layout]) -> Plan:
    """If nothing fits, the plan that comes nearest."""
    needs = {layout: work.kv_sequence(layout.engine_tp) for layout in layouts}
    if not (layouts := [x for x, need in needs.items() if not 0 < _cache_range(work, x)[0] < need]):
        raise InputError(
            f"memory.kv_cache_gib={work.config.memory.kv_cache_gib} can't hold the longest "
            f"sequence, which takes {_rounded(min(needs.values()), math.ceil) / GIB:g}. Raise it."
        )
    lean = leanest(work, hardware, layouts)
    if not lean.fits:
        return lean
    best, setups = lean, [_lean_setup(work, hardware, layout) for layout in layouts]
    for bound, start in sorted(((_bound(s), s) for s in setups), key=lambda pair: pair[0]):
        if bound >= best.seconds:
            break
        if _lean_plan(start).gpu_load > 1:
            continue
        # The leanest leaves the most room, so no other of this layout does its work faster.
        roomy = _fill(start)
        working = roomy.seconds - _hand_overs(roomy.setup)
        for setup in _setups(start):
            if working + _hand_overs(setup) < best.seconds and _lean_plan(setup).fits:
                best = min(best, _fill(setup), key=lambda plan: plan.seconds)
    return best


def leanest(work: Workload, hardware: Hardware, layouts: Sequence[Layout]) -> Plan:
    """Some plan that fits, however slow, or else the nearest miss."""
    stage = max(work.stages, key=lambda stage: stage.tokens)

    def rough(layout: Layout) -> float:
        """The parts that no setting removes."""
        own = max(parameters(work.spec, layout, end) for end in (0, layout.pp - 1))
        inputs = work.spec.layers * work.spec.hidden * work.longest(stage) / layout.cp / layout.tp
        return own * (4 + work.size) + work.size * (inputs + whole / layout.engine_tp)

    whole, misses = parameters(work.spec), []
    for layout in sorted(layouts, key=rough)[:LEAN_LAYOUTS]:
        start = _lean_setup(work, hardware, layout)
        plans = [_lean_plan(start)]
        if plans[0].gpu_load <= 1 < plans[0].host_load:  # with less offloaded, the host may do
            plans += map(_lean_plan, _setups(start))
        if found := next((plan for plan in plans if plan.fits), None):
            return found
        misses += plans
    return min(misses, key=lambda plan: (max(plan.gpu_load, 1), plan.host_load))


def engine_alone(work: Workload, hardware: Hardware, tp: int) -> Setup | None:
    """A split run's engine with all the KV cache that fits, or None if too little does."""
    layout = Layout(hardware.gpus, engine_tp=tp, engine_gpus=work.config.rollout.gpus)
    setup = Setup(work, hardware, layout, frozenset(), False, False, 0)
    smallest, largest = _cache_range(work, layout)
    free = setup.room - total(engine_gpu(setup))
    return setup._replace(kv_bytes=min(largest, free)) if free >= smallest else None


def _hand_overs(setup: Setup) -> float:
    return cost.hand_over(setup).seconds * len(setup.work.stages) * setup.work.train


def _passes(setup: Setup, stage: Stage, packing: Packing) -> cost.Cost:
    layout = replace(setup.layout, engine_tp=1)  # for the cache
    return cost.passes(setup.work, setup.hardware, layout, stage, packing)


def _packings(setup: Setup, stage: Stage) -> list[Packing]:
    """The last needs the least memory. A budget below the longest sample would save none."""
    given, longest = setup.work.config.memory, setup.work.longest(stage)
    budgets = dict.fromkeys(max(n * setup.layout.cp, longest) for n in RANK_TOKENS)
    if given.tokens_per_microbatch != "auto":
        budgets = {given.tokens_per_microbatch: None}
    modes = RECOMPUTE if given.recompute == "auto" else [given.recompute]
    return [Packing(tokens, mode) for mode in modes for tokens in budgets]


def _offloads(work: Workload) -> list[frozenset[str]]:
    """The last frees the most. Gradients go first, because they need no copy."""
    given = work.config.memory
    forced = given.offloaded
    if given.offload != "auto" or not work.train:
        return [forced]
    parts = ["optimizer", *work.roles]
    subsets = (c for count in range(len(parts) + 1) for c in combinations(parts, count))
    return list(dict.fromkeys([forced, *(forced | {"gradients", *c} for c in subsets)]))


def _sleeps(work: Workload, layout: Layout) -> list[bool]:
    given, settings = work.config.memory.engine_sleep, work.config.rollout
    if layout.engine_gpus or settings.keep_kv_cache:
        return [False]
    if given != "auto":
        return [given]
    return [False, *[True] * (work.train and work.generate and settings.sync_weights)]


def _cache_range(work: Workload, layout: Layout) -> tuple[float, float]:
    """From room for the longest sequence to room for all that may run at once."""
    given, sequence = work.config.memory.kv_cache_gib, work.kv_sequence(layout.engine_tp)
    if not work.generate:
        return 0, 0
    if work.embedded:
        return (_rounded(max(EMBEDDED_CACHE, work.kv_sequence(1)), math.ceil),) * 2
    if given != "auto":
        return (given * GIB,) * 2
    most = work.at_once(layout.engine_ranks // layout.engine_tp)
    others = (most - 1) * work.kv_decoding(layout.engine_tp)
    return _rounded(sequence, math.ceil), _rounded(sequence + others, math.ceil)


def _rounded(size: float, direction: Any = math.floor) -> float:
    """To what prints briefly in GiB."""
    return direction(size / GIB * 100) / 100 * GIB


def _lean_setup(work: Workload, hardware: Hardware, layout: Layout) -> Setup:
    host_step, smallest = work.config.memory.optimizer_step == "host", _cache_range(work, layout)[0]
    return Setup(
        work, hardware, layout, _offloads(work)[-1], host_step, _sleeps(work, layout)[-1], smallest
    )


def _lean_plan(setup: Setup) -> Plan:
    return Plan(setup, [_packings(setup, stage)[-1] for stage in setup.work.stages])


def _bound(setup: Setup) -> float:
    """The layout's time with the largest cache and packs, and a free hand-over."""
    room = setup.room - (total(engine_gpu(setup)) - setup.kv_bytes if setup.split else 0)
    largest = min(_cache_range(setup.work, setup.layout)[1], room)
    roomy = setup._replace(kv_bytes=max(largest, setup.kv_bytes))
    return sum(
        cost.generation(roomy, stage).seconds
        + setup.work.train * _passes(setup, stage, _packings(setup, stage)[0]).seconds
        for stage in setup.work.stages
    )


def _setups(lean: Setup) -> Iterator[Setup]:
    for offload, sleep in product(_offloads(lean.work), _sleeps(lean.work, lean.layout)):
        setup = lean._replace(offload=offload, sleep=sleep)
        if "optimizer" in offload and lean.work.config.memory.optimizer_step == "auto":
            both = (setup, setup._replace(host_step=True))
            setup = min(both, key=lambda s: cost.hand_over(s).seconds)
        yield setup


def _fill(setup: Setup) -> Plan:
    """Gives what is free to the KV cache and the packs."""
    stages, (smallest, largest) = setup.work.stages, _cache_range(setup.work, setup.layout)
    peak = total(_lean_plan(setup._replace(kv_bytes=largest)).peak[1])
    most = _rounded(largest - max(peak - setup.room, 0) + 1)  # a byte for float rounding
    plans = []
    # An engine that stays awake beside the trainer takes its cache from the packs.
    shares = (1,) if setup.sleep or setup.split else (1, 0.5, 0.25)
    for size in {max(_rounded(most * share), smallest) for share in shares}:
        sized = setup._replace(kv_bytes=size)
        plans.append(Plan(sized, [_fastest_packing(sized, stage) for stage in stages]))
    return min(plans, key=lambda plan: (plan.seconds, -plan.setup.kv_bytes))


def _fastest_packing(setup: Setup, stage: Stage) -> Packing:
    options = _packings(setup, stage)
    for packing in sorted(options, key=lambda packing: _passes(setup, stage, packing).seconds):
        if max(map(total, gpu_phases(setup, stage, packing).values())) <= setup.room:
            return packing
    return options[-1]
