"""Bytes on a GPU by phase and part, and on a host. tools/bench_memory.py checks them."""

import math
from functools import lru_cache
from typing import NamedTuple

from megarl.algorithms.order import POLICY
from megarl.cluster.layout import Layout
from megarl.config.schema import Stage
from megarl.kernels.chunks import chunk_rows
from megarl.memory.activations import stage_activations, stage_layers
from megarl.memory.hardware import GIB
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import Workload
from megarl.models.blocks.block import PassSettings
from megarl.models.spec import ModelSpec

Parts = dict[str, float]
PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "head",
    "KV cache",
    "buffers",
    "overhead",
)
ADAM_CHUNK = 2**24  # parameters that an offloaded optimizer moves at a time
ADAM_SLOTS = 3  # such chunks under way: one arriving, one stepping, one leaving

# Fitted on an H100. All the rest is counted.
CONTEXT = 0.75 * GIB  # CUDA's context, the libraries' code and their kernels' stacks
ENGINE_CONTEXT, GRAPHS = 0.33 * GIB, 0.22 * GIB  # what vLLM adds, which stays while it sleeps
WORKSPACES = 0.1 * GIB  # of cuBLAS, cuDNN and Transformer Engine
ENGINE_BUFFERS = 0.45 * GIB  # beside its weights
# NCCL's buffers for one group of ranks. Between nodes of one GPU it opens few channels.
COMMUNICATOR, THIN_COMMUNICATOR = 0.475 * GIB, 0.03 * GIB
RANK_HOST, ENGINE_HOST, WORKER_HOST = 2.2 * GIB, 0.9 * GIB, 0.1 * GIB
SAVE_HOST = 0.25 * GIB  # pinned, for the writers
TOKEN_HOST = 80  # a sampled token as a sample, and in its packs with their columns
WAITING_HOST = 16  # and while it waits for its step: id, log-prob, version and text


class _Work(NamedTuple):
    activations: float
    head: float


@lru_cache(maxsize=4096)
def parameters(spec: ModelSpec, layout: Layout = Layout(), stage: int = 0) -> float:  # noqa: B008
    """On one rank of a pipeline stage; by default, in the whole model."""
    tables = 1 if stage == 0 else 0
    shares_embedding = spec.tied and layout.pp == 1
    if stage == layout.pp - 1 and not spec.values and not shares_embedding:
        tables += 1
    layers = stage_layers(spec, layout, stage)
    matrices = sum(count * block.parameters for layer, count in layers.items() for block in layer)
    return (matrices + tables * spec.vocab * spec.hidden) / layout.tp


@lru_cache(maxsize=4096)
def _passes(
    spec: ModelSpec, layout: Layout, stage: int, packing: Packing, size: int, te: bool, longest: int
) -> tuple[_Work, _Work]:
    """The peaks of a forward pass alone and of one with its backward pass, on full packs."""
    pp = layout.pp
    last = stage == pp - 1
    rank_tokens = packing.tokens / layout.cp
    unit = size * rank_tokens  # bytes for one number of each token
    settings = PassSettings(layout, longest, float32=size == 4, transformer_engine=te)
    layers = stage_activations(spec, stage, settings, packing.recompute)
    stream = settings.stream(spec.hidden)
    gathered = 2 * spec.hidden if layout.sequence_parallel else 0

    # Earlier stages hold several packs at once.
    packs = pp - stage if layout.vpp == 1 else pp + (pp - 1 - 2 * stage) / layout.vpp
    held = unit * layers.kept * packs
    moments = [_Work(held + unit * (layers.backward_peak + 2 * stream + gathered), 0)]
    vocab = math.ceil(spec.vocab / layout.tp)
    chunk = 0.0
    if last and spec.values:
        moments.append(_Work(held + unit * 2 * stream, unit * 4 * spec.hidden))
    elif last:
        chunk = min(chunk_rows(vocab, True, layout.cp), rank_tokens) * vocab * size
        moments.append(_Work(held + unit * 2 * stream, unit * 3 * spec.hidden + 1.07 * chunk))
    if stage == 0:  # the embedding's gradient is dense, and comes when a pack is gone
        moments.append(_Work(held * (1 - 1 / packs), vocab * spec.hidden * size))
    forward = _Work(unit * (layers.forward_peak + 5 * stream + gathered), 0.07 * chunk)
    return forward, max(moments, key=sum)


def gpu_phases(setup: Setup, stage: Stage, packing: Packing) -> dict[str, Parts]:
    """The fullest rank's parts in each phase that the run has. `engine` is a split run's."""
    longest, most = setup.work.longest(stage), setup.work.largest_update(stage)
    packing = packing._replace(tokens=int(min(max(packing.tokens, longest), most)))
    ends = [_rank_phases(setup, end, packing, longest) for end in {0, setup.layout.pp - 1}]
    phases = {phase: max((end[phase] for end in ends), key=total) for phase in ends[0]}
    return phases | {"engine": engine_gpu(setup)} if setup.split else phases


def engine_gpu(setup: Setup) -> Parts:
    """An engine alone, as it takes in new weights or generates."""
    work, tp = setup.work, setup.layout.engine_tp
    prefill, logits = _generating(work, tp)
    table = work.spec.vocab * work.spec.hidden * work.size
    # Its start tries the largest batch. Later, one bucket arrives while the last is loaded.
    starting = _Work(prefill, 4 * work.spec.vocab * work.engine_sequences)
    active = max(starting, _Work(0, logits), key=sum)
    buckets = 2 * max(work.config.memory.bucket_mib * 2**20, table)
    return dict.fromkeys(PARTS, 0.0) | {
        "weights": _engine_weights(work, tp),
        "activations": active.activations,
        "head": active.head,
        "KV cache": setup.kv_bytes,
        "buffers": WORKSPACES + ENGINE_BUFFERS + buckets,
        "overhead": CONTEXT + _engine_context(work) + COMMUNICATOR * (1 + (tp > 1)),
    }


def _engine_weights(work: Workload, tp: int) -> float:
    return parameters(work.spec) * work.size / (1 if work.embedded else tp)


def _engine_context(work: Workload) -> float:
    return ENGINE_CONTEXT + GRAPHS * (not work.config.rollout.vllm.get("enforce_eager"))


def _generating(work: Workload, tp: int) -> _Work:
    """The largest prefill, and the logits that follow it."""
    spec, config = work.spec, work.config
    asked = config.eval if config.data.val else config.rollout
    sorts = config.rollout.truncated or asked.top_p < 1 or asked.top_k
    copies = 8 if sorts else 1 + (tp > 1)
    rows = work.engine_sequences if config.data.val else work.at_once(1)
    layers = stage_activations(spec, 0, PassSettings(Layout(tp, tp=tp)), "none")
    prefill = work.engine_tokens * work.size * (layers.forward_peak + 4 * spec.hidden)
    return _Work(prefill, 4 * spec.vocab * rows * copies)


def total(parts: Parts) -> float:
    return sum(parts.values())


def _communicators(setup: Setup) -> float:
    layout = setup.layout
    # Gradients and their norm are reduced even where a rank is alone in its group.
    always = [layout.dp * layout.cp, layout.ranks]
    engines = 1 + layout.engine_gpus if setup.split else layout.engine_tp
    others = [layout.tp, layout.cp, engines, layout.tp * layout.pp, *[layout.pp] * 3]
    shared = sum(size > 1 for size in always + others)
    each = THIN_COMMUNICATOR if setup.hardware.local + setup.engines_beside == 1 else COMMUNICATOR
    return COMMUNICATOR * always.count(1) + each * shared


def _rank_phases(setup: Setup, stage: int, packing: Packing, longest: int) -> dict[str, Parts]:
    work, layout, away = setup.work, setup.layout, setup.offload
    spec, size, shards = work.spec, work.size, layout.dp * layout.cp
    counts = {name: parameters(m, layout, stage) * work.train for name, m in work.roles.items()}
    learned = sum(counts[name] for name in work.order.learners)
    state = 0 if "optimizer" in away else (8 + 4 * (size == 2)) * learned / shards
    inside = work.generate and not setup.split
    engine = _engine_weights(work, layout.engine_tp) * inside
    overhead = CONTEXT + _communicators(setup) + _engine_context(work) * inside

    def phase(*present: str, learner: str = "", active: _Work = _Work(0, 0)) -> Parts:  # noqa: B008
        weights = sum(n for who, n in counts.items() if who in present or who not in away)
        gradients = counts.get(learner, 0) if "gradients" in away else learned
        # The optimizer's chunks pass through once the activations are gone.
        streams = bool(learner) and "optimizer" in away and not setup.host_step
        chunks = streams * 12 * ADAM_CHUNK * ADAM_SLOTS
        chunks, active = (chunks, _Work(0, 0)) if chunks > sum(active) else (0, active)
        awake = inside and ("engine" in present or not setup.sleep)
        return {
            "weights": size * weights + engine * awake,
            "gradients": 4 * gradients,
            "optimizer": state + chunks,
            "activations": active.activations,
            "head": active.head,
            "KV cache": setup.kv_bytes * inside * ("cache" in present or not setup.sleep),
            "buffers": WORKSPACES + ENGINE_BUFFERS * awake,
            "overhead": overhead,
        }

    phases = {}
    if work.generate:
        prefill, logits = _generating(work, layout.engine_tp) if inside else (0, 0)
        busiest = max(_Work(prefill, 0), _Work(0, logits), key=sum)  # one follows the other
        phases["generate"] = phase("engine", "cache", active=busiest)
    if not work.train:
        return {"load": phases["generate"], **phases}

    sizes = (packing, size, work.config.model.backend == "te", longest)
    for forward in work.order.frozen_passes:
        active, _ = _passes(work.roles[forward.role], layout, stage, *sizes)
        phases[forward.role] = phase(POLICY, forward.role, active=active)
    for training in work.order.trainings:
        _, active = _passes(work.roles[training.role], layout, stage, *sizes)
        parts = phase(POLICY, training.role, *training.beside, learner=training.role, active=active)
        for name in training.beside:  # its hidden rows, for a window of packs
            window = 1 if layout.pp == 1 else 8 * layout.pp
            parts["head"] += window * packing.tokens / layout.cp * work.roles[name].hidden * size
        phases["update" if training.role == POLICY else training.role] = parts
    if work.generate:
        phases["reshard"] = phase(POLICY, "engine")
        bucket, table = work.config.memory.bucket_mib * 2**20, spec.vocab * spec.hidden * size
        phases["reshard"]["buffers"] += max(bucket, table) + max(bucket, table * (not spec.tied))
    # A save begins once the engine is ready again, and reads the optimizer where it lies.
    phases["checkpoint"] = phase("engine", "cache") if work.generate else phase(POLICY)

    # A new learner's gradients are freed until its first update, which also brings Adam's moments.
    last = work.order.learners[0]  # they load in the reverse of the order in which they train
    masters = state * (size == 2) / 3
    load = phase(POLICY, last) | {"gradients": 4 * counts[last]}
    load["optimizer"] = masters * (1 - counts[last] / learned)
    load["weights"] -= size * sum(counts[name] for name in work.order.frozen if name not in away)
    loaded = phase(POLICY, *work.order.frozen) | {"gradients": 0, "optimizer": masters}
    moments = [load, loaded]
    if inside:  # the engine starts first, and tries its largest batch
        alone = {"weights": engine, "gradients": 0, "optimizer": 0, "activations": prefill}
        moments.append(
            phases["generate"] | alone | {"head": 4 * spec.vocab * work.engine_sequences}
        )
    return {"load": max(moments, key=total), **phases}


def host_parts(setup: Setup, stage: Stage) -> Parts:
    """Of the first trainer's node."""
    work, layout, ranks = setup.work, setup.layout, setup.hardware.local
    counts = {
        name: max(parameters(model, layout, end) for end in (0, layout.pp - 1)) * work.train
        for name, model in work.roles.items()
    }
    state = 12 * sum(counts[name] for name in work.order.learners) / (layout.dp * layout.cp)
    staging = 6 * ADAM_CHUNK * ADAM_SLOTS * setup.host_step
    # A pool of reward workers serves an engine replica, or a whole split run.
    served = ranks if setup.split else layout.engine_tp
    workers = work.config.reward.workers_on(setup.hardware.cores * served)
    engine, tokens = ENGINE_HOST * work.generate, work.samples(stage) * work.longest(stage)
    # Rank 0 holds all of a split run's samples. Otherwise each rank holds its replica's.
    steps = work.staleness + 1 if setup.split else work.staleness * ranks * served / layout.ranks
    return {
        "processes": ranks * (RANK_HOST + engine * (not setup.split)),
        **({"engines": setup.engines_beside * (RANK_HOST + engine)} if setup.split else {}),
        "reward workers": ranks / served * workers * WORKER_HOST * work.generate,
        "weights": ranks * work.size * sum(n for who, n in counts.items() if who in setup.offload),
        "optimizer": ranks * (state + staging) * ("optimizer" in setup.offload),
        "save buffers": ranks * SAVE_HOST * (work.train and work.config.run.saves),
        "samples": tokens * (ranks * TOKEN_HOST / layout.dp + steps * WAITING_HOST),
    }


def engine_host(setup: Setup) -> Parts:
    """Of a node with engines alone, if there is one."""
    others = setup.layout.engine_gpus * setup.split - setup.engines_beside
    return {"engines": min(others, setup.hardware.per_node) * (RANK_HOST + ENGINE_HOST)}


def checkpoint_bytes(work: Workload) -> float:
    """Float32 master weights and Adam's two moments, and a reference that a stage has replaced."""
    counts = {name: parameters(model) for name, model in work.roles.items()}
    learned = sum(counts[name] for name in work.order.learners)
    frozen = sum(counts[name] for name in work.order.frozen)
    is_replaced = any(stage.reset_reference for stage in work.stages)
    return 12 * learned + work.size * frozen * is_replaced


def save_staging(setup: Setup) -> float:
    """The most that a node copies to spare memory, if an update comes before a save is written."""
    return checkpoint_bytes(setup.work) * setup.hardware.local / setup.hardware.gpus
