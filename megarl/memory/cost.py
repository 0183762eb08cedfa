"""The cost model: seconds and bytes in a step. docs/memory.md states it.

It has to rank settings rightly. As a forecast it is only as good as its guess at the lengths:
prompts and responses of half their limits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.config.schema import Stage
from megarl.memory.footprint import parameters
from megarl.memory.hardware import Hardware
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import Workload
from megarl.models.blocks.block import Traffic
from megarl.models.spec import ModelSpec

NETWORK, PCIE = 25e9, 20e9  # bytes a second for each GPU, one way
HOST_ADAM = 4e7  # parameters a second on one core
TRAIN_SHARE, MEMORY_SHARE = 0.52, 0.72  # of a card's peak rate, and of its bandwidth
HALF_SPEED_TOKENS = 600  # a pack of so few tokens on a rank runs at half the rate
LAYER_LATENCY, TP_LATENCY = 35e-6, 30e-6  # of a decoding step, for each layer
MAP_RATE, SLEEP = 150e9, 0.15  # waking an engine's memory, and emptying torch's cache for it


class Cost(NamedTuple):
    seconds: float
    node: float = 0  # bytes that one GPU sends within its node
    network: float = 0  # and to other nodes

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))


def _send(size: float, span: int, hardware: Hardware) -> Cost:
    """Among ranks that lie within `span` consecutive ones."""
    if span <= hardware.per_node:
        return Cost(size / (hardware.card.link * 1e9), node=size)
    return Cost(size / NETWORK, network=size)


def _ring(ranks: int) -> float:
    return (ranks - 1) / ranks


@lru_cache(maxsize=4096)
def _traffic(spec: ModelSpec, layout: Layout) -> Traffic:
    """Of one pass through all layers."""
    return Traffic(
        tp=spec.total(lambda block: block.traffic(layout).tp),
        cp=spec.total(lambda block: block.traffic(layout).cp),
    )


def generation(setup: Setup, stage: Stage, alone: bool = False) -> Cost:
    """`alone`: of one step's samples from start to end, as in a synchronous run."""
    work, tp, card = setup.work, setup.layout.engine_tp, setup.hardware.card
    if not work.generate or work.config.algorithm.supervised:
        return Cost(0)
    spec, prompt, response = work.spec, work.config.data.max_prompt_tokens / 2, stage.tokens / 2
    replicas = setup.layout.engine_ranks // tp
    samples, lag = math.ceil(work.samples(stage) / replicas), work.staleness * (not alone)
    given = math.ceil(work.in_flight(stage) / replicas) if lag else samples
    at_once = min(
        given, work.engine_sequences, setup.kv_bytes / work.kv_held(tp, prompt + response)
    )
    # The longest response sets the pace once nothing waits for room in the cache.
    steps = stage.tokens + (samples - at_once) * response / at_once
    if lag:  # the engine stays full, unless the longest would expire
        steps = max(samples * response / at_once, stage.tokens / (lag + 1))
    weights, bandwidth = parameters(spec) * work.size / tp, MEMORY_SHARE * card.bandwidth * 1e9
    each = weights / bandwidth + spec.layers * (LAYER_LATENCY + TP_LATENCY * (tp > 1))
    tokens = samples * response
    reading = tokens * work.kv_read(tp, prompt + 2 / 3 * response) / bandwidth
    products = tokens * weights / work.size / (card.tflops * 1e12)  # half hides behind the reading
    sent = _ring(tp) * _traffic(spec, Layout(tp, tp=tp)).tp * tokens * work.size
    seconds = steps * each + reading + 2 * products
    if lag and not work.config.rollout.keep_kv_cache:  # what was running is read in again
        flops = tokens / steps * spec.flops(int(prompt + 2 / 3 * response), 0) / tp
        seconds += flops / (TRAIN_SHARE * card.tflops * 1e12)
    return Cost(seconds).plus(_send(sent, tp, setup.hardware))


def step(setup: Setup, stage: Stage, training: Cost) -> Cost:
    """From one update to the next. `training` is the passes."""
    generating, between = generation(setup, stage), hand_over(setup)
    if not setup.split:
        return generating.plus(between, training)
    # A step's samples must be generated and trained on within the staleness bound.
    both = generation(setup, stage, alone=True).seconds + training.seconds
    seconds = max(generating.seconds, training.seconds, both / (setup.work.staleness + 1))
    _, *traffic = map(max, generating, training.plus(between))
    return Cost(seconds + between.seconds, *traffic)


@lru_cache(maxsize=8192)
def passes(
    work: Workload, hardware: Hardware, layout: Layout, stage: Stage, packing: Packing
) -> Cost:
    """Of the reference, the old policy, the critic and the actor, with their exchanges."""
    algorithm, spec = work.config.algorithm, work.spec
    response = stage.tokens // 2
    length = work.config.data.max_prompt_tokens // 2 + response
    samples = work.samples(stage) / layout.dp
    if samples < work.updates:  # some replicas have nothing to do
        samples = work.updates
    whole, trunk = spec.flops(length, response), spec.flops(length, 0)
    selective = spec.total(lambda block: block.flops(length) if block.recomputed else 0)
    again = {"none": 0, "selective": selective, "full": trunk}[packing.recompute]

    def forward_flops(role: str) -> float:
        model = work.roles[role]
        return model.flops(length, 0 if model.values else response)

    shares = dict.fromkeys(work.order.frozen, 1.0)  # of the batch, that a role's pass covers
    for forward in work.order.trained_passes:
        skips_first_update = forward.column == "old" and not algorithm.kl_in_reward
        shares[forward.role] = _ring(work.updates) if skips_first_update else 1
    forwards = sum(shares.values())
    flops = sum(share * forward_flops(role) for role, share in shares.items())
    learners = []
    for training in work.order.trainings:
        model = work.roles[training.role]
        recomputed = again * model.flops(length, 0) / trunk
        flops += training.epochs * (3 * forward_flops(training.role) + recomputed)
        learners.append((model, training.epochs))

    share = samples * length / work.updates
    packs = max(share / max(packing.tokens, length), 1)
    local = share / packs / layout.cp
    rate = (
        TRAIN_SHARE
        * hardware.card.tflops
        * 1e12
        * local
        / (local + HALF_SPEED_TOKENS * layout.tp**0.5)
    )
    # A pipeline waits for its fullest stage, which may have the head, and to fill and drain.
    chunks = layout.layers_by_chunk(spec.layers)
    fullest = max(
        sum(chunks[:: layout.pp]) * trunk / spec.layers,
        chunks[-1] * layout.vpp * trunk / spec.layers + whole - trunk,
    )
    stretch = fullest / whole * (1 + (layout.pp - 1) / (layout.vpp * packs))
    stretch *= 1 + spec.total(lambda block: block.idle_flops(length, layout)) / whole
    costs = [Cost(samples * flops * stretch / (layout.tp * layout.cp * rate))]

    sweeps = forwards + sum(epochs for _, epochs in learners) * (2 + (packing.recompute != "none"))
    unit = sweeps * samples * length / layout.cp * work.size
    replica = layout.ranks // layout.pp
    traffic = _traffic(spec, layout)
    tp_bytes = unit * traffic.tp / layout.pp * _ring(layout.tp)
    cp_bytes = unit * traffic.cp / layout.pp * _ring(layout.cp)
    costs.append(_send(tp_bytes, layout.tp, hardware))
    costs.append(_send(cp_bytes, layout.tp * layout.cp, hardware))
    if layout.pp > 1:
        costs.append(_send(unit * layout.vpp * spec.hidden / layout.tp, layout.ranks, hardware))
    for model, epochs in learners:
        each = (4 + work.size) * parameters(model, layout) * _ring(layout.dp * layout.cp)
        costs.append(_send(epochs * work.updates * each, replica, hardware))
    return Cost(0).plus(*costs)


def hand_over(setup: Setup) -> Cost:
    """The weight sync, the engine's sleep, and what is offloaded."""
    work, layout, away = setup.work, setup.layout, setup.offload
    whole = parameters(work.spec) * work.size
    counts = {name: parameters(model, layout) for name, model in work.roles.items()}
    learned = sum(counts[name] for name in work.order.learners)
    # Frozen weights needn't be copied back.
    trips = {name: 2 if name in work.order.learners else 1 for name in counts if name in away}
    seconds = work.size * sum(number * counts[name] for name, number in trips.items()) / PCIE
    seconds += ("gradients" in away) * 4 * learned / MAP_RATE
    if "optimizer" in away:
        steps = work.updates * work.config.algorithm.epochs
        each = (
            max(1 / (HOST_ADAM * setup.hardware.cores), 4 / PCIE) if setup.host_step else 12 / PCIE
        )
        seconds += steps * each * learned / (layout.dp * layout.cp)
    if setup.sleep:
        seconds += SLEEP + (whole / layout.engine_tp + setup.kv_bytes) / MAP_RATE
    span = layout.ranks if layout.pp > 1 else layout.tp
    syncs = work.generate and not work.config.algorithm.supervised
    synced = 2 * whole * _ring(layout.tp * layout.pp) * syncs
    sent = _send(whole * setup.split, layout.ranks + layout.engine_gpus, setup.hardware)
    return Cost(seconds).plus(_send(synced, span, setup.hardware), sent)
