"""The cost model: seconds and bytes in a step. docs/memory.md states it.

It has to rank settings rightly. As a forecast it is only as good as its guess at the lengths:
prompts of half their limit, and responses spread evenly up to theirs.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from megarl.algorithms.order import POLICY
from megarl.cluster.layout import Layout
from megarl.config.schema import Stage
from megarl.memory.footprint import ADAM_BYTES, GRADIENT_BYTES
from megarl.memory.hardware import Hardware
from megarl.memory.parameters import parameters, shard, used_parameters
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import Workload
from megarl.models.blocks.block import Traffic
from megarl.models.spec import ModelSpec

NETWORK = 25e9  # bytes a second for each GPU, one way
PCIE = 20e9  # likewise
FILE_RATE = 8e9  # assumed: bytes a second from the page cache to a GPU
HOST_ADAM = 4e7  # parameters a second on one core
TRAIN_SHARE = 0.52  # of a card's peak rate
MEMORY_SHARE = 0.72  # of its memory's bandwidth
HALF_SPEED_TOKENS = 600  # a pack of so few tokens on a rank runs at half the rate
GROUPED_SLOWDOWN = 1.2  # of the experts' products, against dense ones
HALF_SPEED_WIDTH = 250  # so thin a slice of an expert takes as long to move rows as to multiply
EXPERT_GRADIENT_BYTES = 12  # moved for each weight of an expert, to add a pack's gradient to it
LAYER_LATENCY = 35e-6  # seconds for each layer of a decoding step
TP_LATENCY = 30e-6  # on top of that, if the engine has tensor parallelism
EQUAL_LENGTHS = 0.05  # assumed: the chance of responses that are all equally long
MAP_RATE = 150e9  # bytes a second at which an engine's memory wakes
SLEEP = 0.15  # seconds to empty torch's cache for it


class Cost(NamedTuple):
    """The time and the traffic of some work."""

    seconds: float
    node: float = 0  # bytes that one GPU sends within its node
    network: float = 0  # and to other nodes

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))


def _send(size: float, span: int, hardware: Hardware) -> Cost:
    """Sending `size` bytes among ranks that lie within `span` consecutive ones."""
    if span <= hardware.per_node:
        return Cost(size / (hardware.card.link * 1e9), node=size)
    return Cost(size / NETWORK, network=size)


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks


@lru_cache(maxsize=4096)
def _traffic(spec: ModelSpec, layout: Layout) -> Traffic:
    """The traffic of one pass through all layers."""
    return Traffic(
        tp=spec.total(lambda block: block.traffic(layout).tp),
        cp=spec.total(lambda block: block.traffic(layout).cp),
        experts=spec.total(lambda block: block.traffic(layout).experts),
    )


def generation(setup: Setup, stage: Stage, alone: bool = False) -> Cost:
    """Generating one step's samples. `alone`: from start to end, as in a synchronous run."""
    work = setup.work
    if not work.generate or work.config.algorithm.supervised:
        return Cost(0)
    spec = work.spec
    tp = setup.layout.engine_tp
    card = setup.hardware.card
    prompt = work.config.data.max_prompt_tokens / 2
    response = stage.tokens / 2
    context = prompt + 2 / 3 * response  # of the average token, as long responses have more
    lag = 0 if alone else work.staleness

    replicas = setup.layout.engine_ranks // tp
    samples = math.ceil(work.samples(stage) / replicas)
    tokens = samples * response
    requests = math.ceil(work.in_flight(stage) / replicas) if lag else samples
    at_once = min(requests, work.engine_sequences, setup.kv_bytes / work.kv_held(tp, context))
    if lag:  # the engine stays full, unless the longest response would expire
        steps = max(tokens / at_once, stage.tokens / (lag + 1))
    else:  # the longest response sets the pace once nothing waits for room in the cache
        steps = stage.tokens + _waiting(setup, samples, prompt, response) * response / at_once

    weights = work.engine_bytes(used_parameters(spec, max(tokens / steps, 1))) / tp  # a step reads
    bandwidth = MEMORY_SHARE * card.bandwidth * 1e9
    latency = LAYER_LATENCY + TP_LATENCY if tp > 1 else LAYER_LATENCY
    step_seconds = weights / bandwidth + spec.layers * latency
    reading = tokens * work.kv_read(tp, context) / bandwidth
    active = used_parameters(spec) / tp
    products = tokens * active / (card.tflops * 1e12)  # half hides behind the reading
    seconds = steps * step_seconds + reading + 2 * products
    if lag and not work.config.rollout.keep_kv_cache:  # what was running is read in again
        flops = tokens / steps * spec.flops(int(context), 0) / tp
        seconds += flops / (TRAIN_SHARE * card.tflops * 1e12)
    if work.reward_model:  # on one rank of each replica, or on every rank of a split run's trainer
        responses = work.samples(stage) / setup.layout.ranks if setup.split else samples
        scored = responses * (prompt + response)
        seconds += 2 * work.reward_model.parameters * scored / (TRAIN_SHARE * card.tflops * 1e12)
    sent = _ring(tp) * _traffic(spec, Layout(tp, tp=tp)).tp * tokens * work.size
    return Cost(seconds).plus(_send(sent, tp, setup.hardware))


def _waiting(setup: Setup, samples: int, prompt: float, response: float) -> float:
    """How many of a replica's samples find no room, if all are to start together."""
    work = setup.work

    def beyond_cache(tokens: float) -> float:
        cache_holds = setup.kv_bytes / work.kv_held(setup.layout.engine_tp, tokens)
        return samples - min(samples, work.engine_sequences, cache_holds)

    if_spread = beyond_cache(prompt + response / 2)  # they hold the most when half have ended
    if_equal = beyond_cache(prompt + response)
    return if_spread + EQUAL_LENGTHS * (if_equal - if_spread)


def step(setup: Setup, stage: Stage, training: Cost) -> Cost:
    """A whole step, from one update to the next. `training` is the cost of its passes."""
    generating = generation(setup, stage)
    between = hand_over(setup)
    if not setup.split:
        return generating.plus(between, training)
    # A step's samples must be generated and trained on within the staleness bound.
    both = generation(setup, stage, alone=True).seconds + training.seconds
    seconds = max(generating.seconds, training.seconds, both / (setup.work.staleness + 1))
    trainers = training.plus(between)
    return Cost(
        seconds + between.seconds,
        node=max(generating.node, trainers.node),
        network=max(generating.network, trainers.network),
    )


class _Share(NamedTuple):
    """What one data-parallel replica trains on in a step."""

    samples: float
    length: int  # of each, with its prompt
    response: int


@lru_cache(maxsize=8192)
def passes(
    work: Workload, hardware: Hardware, layout: Layout, stage: Stage, packing: Packing
) -> Cost:
    """A step's passes of the reference, old policy, critic and actor, with their exchanges."""
    response = stage.tokens // 2
    length = work.config.data.max_prompt_tokens // 2 + response
    samples = max(work.samples(stage) / layout.dp, work.updates)  # some replicas may be idle
    share = _Share(samples, length, response)

    update_tokens = samples * length / work.updates
    packs = max(update_tokens / max(packing.tokens, length), 1)  # in an update
    rank_tokens = update_tokens / packs / layout.cp  # of a pack
    best_rate = TRAIN_SHARE * hardware.card.tflops * 1e12
    rate = best_rate * rank_tokens / (rank_tokens + HALF_SPEED_TOKENS * layout.tp**0.5)

    flops = _sample_flops(work, share, packing.recompute)
    stretch = _pipeline_stretch(work.spec, layout, share, packs)
    computing = Cost(samples * flops * stretch / (layout.tp * layout.cp * rate))
    gradients = _expert_gradients(work, hardware, layout, packs)
    exchanges = _exchanges(work, hardware, layout, share, packing.recompute)
    return computing.plus(gradients, *exchanges)


def _expert_gradients(work: Workload, hardware: Hardware, layout: Layout, packs: float) -> Cost:
    """Each of an update's `packs` adds to the gradients of all the experts on a rank."""
    weights = 0.0
    for training in work.order.trainings:
        weights += training.epochs * shard(work.roles[training.role], layout).experts
    moved = work.updates * packs * weights * EXPERT_GRADIENT_BYTES
    return Cost(moved / (MEMORY_SHARE * hardware.card.bandwidth * 1e9))


def _forward_shares(work: Workload) -> dict[str, float]:
    """The share of the batch that each role's pass without gradients covers."""
    shares = dict.fromkeys(work.order.frozen, 1.0)
    teachers = work.config.teacher.roles
    shares |= {role: 1 / len(teachers) for role in teachers}  # a guess: the plan reads no data
    for forward in work.order.trained_passes:
        skips_first_update = forward.column == "old" and not work.config.algorithm.kl_in_reward
        shares[forward.role] = (work.updates - 1) / work.updates if skips_first_update else 1
    return shares


def _sample_flops(work: Workload, share: _Share, recompute: str) -> float:
    """The FLOPs of all of a step's passes over one sample."""
    length = share.length
    trunk = work.spec.flops(length, 0)
    selective = work.spec.total(lambda block: block.flops(length) if block.recomputed else 0)
    repeated = {"none": 0, "selective": selective, "full": trunk}[recompute]

    def forward_flops(role: str) -> float:
        model = work.roles[role]
        return model.flops(length, 0 if model.values else share.response)

    flops = sum(covered * forward_flops(role) for role, covered in _forward_shares(work).items())
    for training in work.order.trainings:
        sweeps = 2 if training.role in work.adapters else 3  # frozen weights have no gradient
        recomputed = repeated * work.roles[training.role].flops(length, 0) / trunk
        flops += training.epochs * (sweeps * forward_flops(training.role) + recomputed)
    return flops


def _pipeline_stretch(spec: ModelSpec, layout: Layout, share: _Share, packs: float) -> float:
    """A pass's time over that of the whole model on one stage.

    A pipeline waits for its fullest stage, which may have the head, and to fill and drain.
    Experts take longer than their FLOPs.
    """
    whole = spec.flops(share.length, share.response)
    trunk = spec.flops(share.length, 0)
    chunks = layout.layers_by_chunk(spec.layers)
    first_stage = sum(chunks[:: layout.pp]) * trunk / spec.layers
    last_stage = chunks[-1] * layout.vpp * trunk / spec.layers + whole - trunk
    bubble = (layout.pp - 1) / (layout.vpp * packs)
    idle = spec.total(lambda block: block.idle_flops(share.length, layout)) / whole
    slower = _expert_delay(spec, layout) * share.length / whole
    return max(first_stage, last_stage) / whole * (1 + bubble) * (1 + idle + slower)


def _expert_delay(spec: ModelSpec, layout: Layout) -> float:
    """The FLOPs that dense products would do in the extra time that a token's experts take.

    Every ETP rank moves whole rows, however thin its slice of an expert is.
    """
    if spec.router is None:
        return 0
    flops = 2 * (used_parameters(spec) - shard(spec).dense)
    moving = HALF_SPEED_WIDTH * layout.etp / spec.expert_ffn
    return flops * (GROUPED_SLOWDOWN - 1 + moving)


def _exchanges(
    work: Workload, hardware: Hardware, layout: Layout, share: _Share, recompute: str
) -> Iterator[Cost]:
    """What the passes send along each parallel axis."""
    epochs = sum(training.epochs for training in work.order.trainings)
    sweeps_an_epoch = 2 if recompute == "none" else 3
    sweeps = sum(_forward_shares(work).values()) + epochs * sweeps_an_epoch
    # Bytes for one number of each token, in all sweeps through the layers.
    unit = sweeps * share.samples * share.length / layout.cp * work.size
    traffic = _traffic(work.spec, layout)
    yield _send(unit * traffic.tp / layout.pp * _ring(layout.tp), layout.tp, hardware)
    yield _send(unit * traffic.cp / layout.pp * _ring(layout.cp), layout.tp * layout.cp, hardware)
    exchange = layout.ep * layout.etp
    yield _send(unit * traffic.experts / layout.pp * _ring(exchange), exchange, hardware)
    if layout.pp > 1:
        yield _send(unit * layout.vpp * work.spec.hidden / layout.tp, layout.ranks, hardware)
    for training in work.order.trainings:  # gradients are reduced, and new weights gathered
        dense, experts = work.learned(training.role, layout)
        count = dense * _ring(layout.dp * layout.cp) + experts * _ring(layout.expert_dp)
        each = (GRADIENT_BYTES + work.size) * count
        yield _send(training.epochs * work.updates * each, layout.ranks // layout.pp, hardware)


def hand_over(setup: Setup) -> Cost:
    """What lies between training and generation: offloads, the engine's sleep, the weight sync."""
    work = setup.work
    layout = setup.layout
    weights = parameters(work.spec) * work.size
    seconds = _offload_seconds(setup)
    if setup.sleep:
        seconds += SLEEP + (weights / layout.engine_tp + setup.kv_bytes) / MAP_RATE

    return Cost(seconds).plus(*_weight_sync(setup))


def _weight_sync(setup: Setup) -> Iterator[Cost]:
    """Dense weights go whole to every rank. An engine rank gets only the experts that it holds."""
    work = setup.work
    layout = setup.layout
    hardware = setup.hardware
    dense, experts = (count * work.size for count in shard(work.spec))
    one_copy = layout.ep * layout.etp * layout.pp  # the ranks that hold it
    received = experts / layout.engine_tp
    if setup.split and work.config.sends_adapters:  # each engine rank reads the whole base
        sent = sum(work.learned(POLICY, Layout())) * work.size
        yield _send(sent, layout.ranks + layout.engine_gpus, hardware)
        yield Cost((dense + experts) / FILE_RATE)
        return
    if work.generate and not work.config.algorithm.supervised:
        span = layout.ranks if layout.pp > 1 else layout.tp
        yield _send(2 * dense * _ring(layout.tp * layout.pp), span, hardware)
        if not setup.split:
            span = layout.ranks if layout.pp > 1 else one_copy
            yield _send(received * _ring(one_copy), span, hardware)
    if setup.split:
        replicas = layout.engine_gpus // layout.engine_tp
        sent = experts / one_copy * math.ceil(replicas / layout.expert_dp)
        yield _send(dense + max(sent, received), layout.ranks + layout.engine_gpus, hardware)


def _offload_seconds(setup: Setup) -> float:
    work = setup.work
    layout = setup.layout
    counts = {name: work.own_parameters(name, layout) for name in work.roles}
    learned = sum(sum(work.learned(name, layout)) for name in work.order.learners)

    moved = 0.0
    for name, count in counts.items():
        if name in setup.offload:
            # An adapted actor's base comes for the sync, and for training.
            twice = name == POLICY or (name in work.order.learners and name not in work.adapters)
            trips = 2 if twice else 1  # frozen weights needn't be copied back
            moved += trips * count
    seconds = work.size * moved / PCIE
    if setup.parks_reward_model:
        seconds += work.reward_weights / PCIE
    if "gradients" in setup.offload:
        seconds += GRADIENT_BYTES * learned / MAP_RATE
    if "optimizer" in setup.offload:
        if setup.host_step:
            per_parameter = max(1 / (HOST_ADAM * setup.hardware.cores), GRADIENT_BYTES / PCIE)
        else:
            per_parameter = ADAM_BYTES / PCIE
        steps = work.updates * work.config.algorithm.epochs
        for name in work.order.learners:
            seconds += steps * per_parameter * work.learned(name, layout).optimized(layout)
    return seconds
