"""Finds the fastest settings that fit in memory, among those that the user left open."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations, product
from typing import Any, NamedTuple

from megarl.algorithms.order import POLICY
from megarl.cluster.layout import Layout
from megarl.config.memory import OFFLOADABLE
from megarl.config.schema import Stage
from megarl.config.teacher import TEACHER
from megarl.errors import InputError
from megarl.memory import cost
from megarl.memory.footprint import GRADIENT_BYTES, Parts, engine_gpu, gpu_phases, total
from megarl.memory.hardware import GIB, Hardware
from megarl.memory.host import engine_host, host_parts
from megarl.memory.parameters import most_parameters, parameters
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import EMBEDDED_CACHE, Workload

RANK_TOKENS = (16384, 12288, 8192, 4096, 2048)  # in a pack, for each CP rank
RECOMPUTE = ("none", "selective", "full")
LEAN_LAYOUTS = 8  # if none of the most promising fits, the rest are not tried


@dataclass(frozen=True)
class Plan:
    """A run's memory settings, with the bytes and seconds that follow from them."""

    setup: Setup
    packings: list[Packing]  # of each length stage

    @cached_property
    def gpu(self) -> list[dict[str, Parts]]:
        """The parts on the fullest GPU in each phase, for each stage."""
        pairs = zip(self.setup.work.stages, self.packings, strict=True)
        return [gpu_phases(self.setup, stage, packing) for stage, packing in pairs]

    @cached_property
    def host(self) -> Parts:
        """The parts on the fullest host."""
        trainers = (host_parts(self.setup, stage) for stage in self.setup.work.stages)
        return max(*trainers, engine_host(self.setup), key=total)

    @cached_property
    def training(self) -> list[cost.Cost]:
        """The cost of a step's passes in each stage."""
        pairs = zip(self.setup.work.stages, self.packings, strict=True)
        return [_passes(self.setup, stage, packing) for stage, packing in pairs]

    @cached_property
    def costs(self) -> list[cost.Cost]:
        """The cost of a whole step in each stage."""
        pairs = zip(self.setup.work.stages, self.training, strict=True)
        return [cost.step(self.setup, stage, training) for stage, training in pairs]

    @property
    def elapsed(self) -> float:
        """The seconds that one step of each stage takes, in sum."""
        return sum(each.seconds for each in self.costs)

    @cached_property
    def seconds(self) -> float:
        """`elapsed` as if no work overlapped, so that each side of a split run counts."""
        setup = self.setup
        generating = sum(cost.generation(setup, stage).seconds for stage in setup.work.stages)
        training = sum(each.seconds for each in self.training) if setup.work.train else 0
        return generating + _hand_overs(setup) + training

    @property
    def peak(self) -> tuple[str, Parts]:
        """The name and the parts of the fullest phase."""
        phases = chain.from_iterable(stage.items() for stage in self.gpu)
        return max(phases, key=lambda phase: total(phase[1]))

    @property
    def gpu_load(self) -> float:
        """What the fullest GPU needs, over what it may take."""
        return total(self.peak[1]) / self.setup.room

    @property
    def host_load(self) -> float:
        return total(self.host) / (self.setup.hardware.host_bytes or math.inf)

    @property
    def fits(self) -> bool:
        return self.host_load <= 1 and self.gpu_load <= 1

    def memory_settings(self) -> dict[str, Any]:
        """The plan as the config's `memory` keys. One that differs between stages stays `auto`."""
        setup = self.setup
        settings = {
            "tokens_per_microbatch": _same_or_auto([each.tokens for each in self.packings]),
            "recompute": _same_or_auto([each.recompute for each in self.packings]),
            "offload": [part for part in OFFLOADABLE if part in setup.offload] or "none",
            "optimizer_step": "host" if setup.host_step else "gpu",
            "engine_sleep": setup.sleep,
        }
        if setup.kv_bytes:
            settings["kv_cache_gib"] = setup.kv_bytes / GIB
        return settings


class _CacheRange(NamedTuple):
    """The sizes of KV cache that are worth a try, in bytes."""

    smallest: float
    largest: float


def choose(work: Workload, hardware: Hardware, layouts: Sequence[Layout]) -> Plan:
    """The fastest plan in one of these layouts or, if none fits, the one that comes nearest."""
    layouts = _with_enough_cache(work, layouts)
    best = leanest(work, hardware, layouts)
    if not best.fits:
        return best
    lean_setups = [_lean_setup(work, hardware, layout) for layout in layouts]
    bounded = [(_lower_bound(lean), lean) for lean in lean_setups]
    for bound, lean in sorted(bounded, key=lambda pair: pair[0]):
        if bound >= best.seconds:
            break
        if _lean_plan(lean).gpu_load > 1:
            continue
        # The leanest leaves the most room, so no other of this layout does its work faster.
        roomy = _fill(lean)
        working = roomy.seconds - _hand_overs(roomy.setup)
        for setup in _setups(lean):
            if working + _hand_overs(setup) < best.seconds and _lean_plan(setup).fits:
                best = min(best, _fill(setup), key=lambda plan: plan.seconds)
    return best


def leanest(work: Workload, hardware: Hardware, layouts: Sequence[Layout]) -> Plan:
    """Some plan that fits, however slow, or else the nearest miss."""
    longest = max(work.longest(stage) for stage in work.stages)
    spec = work.spec

    def least_bytes(layout: Layout) -> float:
        """Roughly, the parts that no setting removes."""
        each = work.size if POLICY in work.adapters else GRADIENT_BYTES + work.size
        trained = most_parameters(spec, layout) * each
        layer_inputs = spec.layers * spec.hidden * longest / layout.cp / layout.tp
        return trained + work.size * (layer_inputs + parameters(spec) / layout.engine_tp)

    misses = []
    for layout in sorted(layouts, key=least_bytes)[:LEAN_LAYOUTS]:
        lean = _lean_setup(work, hardware, layout)
        plans = [_lean_plan(lean)]
        if plans[0].gpu_load <= 1 < plans[0].host_load:  # with less offloaded, the host may do
            plans += [_lean_plan(setup) for setup in _setups(lean)]
        for plan in plans:
            if plan.fits:
                return plan
        misses += plans
    return min(misses, key=lambda plan: (max(plan.gpu_load, 1), plan.host_load))


def engine_alone(work: Workload, hardware: Hardware, tp: int) -> Setup | None:
    """A split run's engine with all the KV cache that fits, or None if too little does."""
    rollout = work.config.rollout
    layout = Layout(
        hardware.gpus, engine_tp=tp, engine_gpus=rollout.gpus, engine_ep=rollout.expert_parallel
    )
    setup = Setup(work, hardware, layout, frozenset(), host_step=False, sleep=False, kv_bytes=0)
    smallest, largest = _cache_range(work, layout)
    free = setup.room - total(engine_gpu(setup))
    return setup._replace(kv_bytes=min(largest, free)) if free >= smallest else None


def _same_or_auto(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else "auto"


def _with_enough_cache(work: Workload, layouts: Sequence[Layout]) -> list[Layout]:
    """The layouts whose KV cache, if the user set its size, can hold the longest sequence."""
    needs = {layout: work.kv_sequence(layout.engine_tp) for layout in layouts}
    enough = []
    for layout, need in needs.items():
        cache = _cache_range(work, layout).smallest
        if not cache or cache >= need:
            enough.append(layout)
    if not enough:
        raise InputError(
            f"memory.kv_cache_gib={work.config.memory.kv_cache_gib} can't hold the longest "
            f"sequence, which takes {_rounded(min(needs.values()), math.ceil) / GIB:g}. Raise it."
        )
    return enough


def _hand_overs(setup: Setup) -> float:
    """The seconds of one hand-over in each stage, in sum."""
    if not setup.work.train:
        return 0
    return cost.hand_over(setup).seconds * len(setup.work.stages)


def _passes(setup: Setup, stage: Stage, packing: Packing) -> cost.Cost:
    layout = replace(setup.layout, engine_tp=1)  # which plays no part, so that results are reused
    return cost.passes(setup.work, setup.hardware, layout, stage, packing)


def _packings(setup: Setup, stage: Stage) -> list[Packing]:
    """The packings to try. The last needs the least memory."""
    given = setup.work.config.memory
    if given.tokens_per_microbatch == "auto":
        longest = setup.work.longest(stage)  # a budget below it would save nothing
        distinct = {max(tokens * setup.layout.cp, longest) for tokens in RANK_TOKENS}
        budgets = sorted(distinct, reverse=True)
    else:
        budgets = [given.tokens_per_microbatch]
    modes = RECOMPUTE if given.recompute == "auto" else [given.recompute]
    return [Packing(tokens, mode) for mode in modes for tokens in budgets]


def _offloads(work: Workload) -> list[frozenset[str]]:
    """The sets of parts to try offloading. The last frees the most."""
    given = work.config.memory
    forced = given.offloaded
    later_teachers = work.config.teacher.roles[1:]  # which go where the first does
    roles = [role for role in work.roles if role not in later_teachers and not work.borrows(role)]
    parts = ["optimizer", *roles]
    if work.reward_model and not work.config.rollout.gpus:
        parts.append("reward_model")
    options = [forced]
    if given.offload == "auto" and work.train:
        for count in range(len(parts) + 1):
            # Gradients go first, because they need no copy.
            options += [forced | {"gradients", *chosen} for chosen in combinations(parts, count)]
    options = [each.union(later_teachers) if TEACHER in each else each for each in options]
    return list(dict.fromkeys(options))


def _sleeps(work: Workload, layout: Layout) -> list[bool]:
    """The values of `memory.engine_sleep` to try. The last frees the most."""
    rollout = work.config.rollout
    if layout.engine_gpus or rollout.keep_kv_cache:
        return [False]
    if work.config.memory.engine_sleep != "auto":
        return [work.config.memory.engine_sleep]
    if work.train and work.generate and rollout.sync_weights:
        return [False, True]
    return [False]


def _cache_range(work: Workload, layout: Layout) -> _CacheRange:
    """From room for the longest sequence to room for all that may run at once."""
    if not work.generate:
        return _CacheRange(0, 0)
    if work.embedded:
        size = _rounded(max(EMBEDDED_CACHE, work.kv_sequence(1)), math.ceil)
        return _CacheRange(size, size)
    given = work.config.memory.kv_cache_gib
    if given != "auto":
        return _CacheRange(given * GIB, given * GIB)
    sequence = work.kv_sequence(layout.engine_tp)
    at_once = work.at_once(layout.engine_ranks // layout.engine_tp)
    others = (at_once - 1) * work.kv_decoding(layout.engine_tp)
    return _CacheRange(_rounded(sequence, math.ceil), _rounded(sequence + others, math.ceil))


def _rounded(size: float, direction: Callable[[float], int] = math.floor) -> float:
    """Rounds bytes to hundredths of a GiB, which print briefly."""
    return direction(size / GIB * 100) / 100 * GIB


def _lean_setup(work: Workload, hardware: Hardware, layout: Layout) -> Setup:
    """The layout's setup that needs the least GPU memory."""
    return Setup(
        work,
        hardware,
        layout,
        offload=_offloads(work)[-1],
        host_step=work.config.memory.optimizer_step == "host",
        sleep=_sleeps(work, layout)[-1],
        kv_bytes=_cache_range(work, layout).smallest,
    )


def _lean_plan(setup: Setup) -> Plan:
    """The setup with the packings that need the least memory."""
    return Plan(setup, [_packings(setup, stage)[-1] for stage in setup.work.stages])


def _lower_bound(setup: Setup) -> float:
    """The layout's seconds with the largest cache and packs, and a hand-over that is free."""
    room = setup.room
    if setup.split:
        room -= total(engine_gpu(setup)) - setup.kv_bytes
    largest = min(_cache_range(setup.work, setup.layout).largest, room)
    roomy = setup._replace(kv_bytes=max(largest, setup.kv_bytes))
    bound = 0.0
    for stage in setup.work.stages:
        seconds = cost.generation(roomy, stage).seconds
        if setup.work.train:
            seconds += _passes(setup, stage, _packings(setup, stage)[0]).seconds
        bound += seconds
    return bound


def _setups(lean: Setup) -> Iterator[Setup]:
    """Each way to offload and to sleep in this layout, with the faster place for Adam's step."""
    for offload, sleep in product(_offloads(lean.work), _sleeps(lean.work, lean.layout)):
        setup = lean._replace(offload=offload, sleep=sleep)
        if "optimizer" in offload and lean.work.config.memory.optimizer_step == "auto":
            both = (setup, setup._replace(host_step=True))
            setup = min(both, key=lambda each: cost.hand_over(each).seconds)
        yield setup


def _fill(setup: Setup) -> Plan:
    """Gives the memory that is free to the KV cache and the packs."""
    stages = setup.work.stages
    smallest = _cache_range(setup.work, setup.layout).smallest
    most = _largest_cache(_lean_plan(setup))
    sizes = {most}
    if not (setup.sleep or setup.split):  # then the engine takes its cache from the packs
        with_full_packs = Plan(setup, [_packings(setup, stage)[0] for stage in stages])
        sizes |= {_rounded(most / 2), _rounded(most / 4), _largest_cache(with_full_packs)}
    plans = []
    for size in {max(size, smallest) for size in sizes}:
        sized = setup._replace(kv_bytes=size)
        plans.append(Plan(sized, [_fastest_packing(sized, stage) for stage in stages]))
    return min(plans, key=lambda plan: (plan.seconds, -plan.setup.kv_bytes))


def _largest_cache(plan: Plan) -> float:
    """The bytes of KV cache that fit beside the plan's packs, up to all that can be used."""
    setup = plan.setup
    largest = _cache_range(setup.work, setup.layout).largest
    _, fullest = Plan(setup._replace(kv_bytes=largest), plan.packings).peak
    excess = max(total(fullest) - setup.room, 0)
    return _rounded(largest - excess + 1)  # a byte for float rounding


def _fastest_packing(setup: Setup, stage: Stage) -> Packing:
    """The fastest packing that fits, or else the leanest."""
    options = _packings(setup, stage)
    for packing in sorted(options, key=lambda packing: _passes(setup, stage, packing).seconds):
        phases = gpu_phases(setup, stage, packing)
        if all(total(parts) <= setup.room for parts in phases.values()):
            return packing
    return options[-1]
