"""The bytes that a run takes in a host's memory, and on disk."""

from megarl.cluster.layout import Layout
from megarl.config.schema import Stage
from megarl.memory.footprint import ADAM_BYTES, ADAM_CHUNK, ADAM_SLOTS, Parts
from megarl.memory.hardware import GIB
from megarl.memory.parameters import fullest_stage, shard
from megarl.memory.setup import Setup
from megarl.memory.workload import Workload
from megarl.reshard.engine_cuts import engine_cuts

# Fitted on a host with an H100. All the rest is counted.
RANK_HOST = 2.2 * GIB  # a process with torch and CUDA
ENGINE_HOST = 0.9 * GIB  # what an engine adds to it
WORKER_HOST = 0.1 * GIB  # a reward worker
SAVE_HOST = 0.25 * GIB  # pinned, for the checkpoint's writers
TOKEN_HOST = 80  # a sampled token as a sample, and in its packs with their columns
WAITING_HOST = 16  # and while it waits for its step: id, log-prob, version and text
_STAGING_BYTES = 6  # a gradient and a weight, on their way to and from a step on the host


def host_parts(setup: Setup, stage: Stage) -> Parts:
    """The parts on the first trainer's node."""
    work = setup.work
    layout = setup.layout
    ranks = setup.hardware.local
    with_engine = RANK_HOST + ENGINE_HOST if work.generate else RANK_HOST
    if setup.split:
        parts = {"processes": ranks * RANK_HOST, "engines": setup.engines_beside * with_engine}
        ranks_per_pool = 1  # of reward workers
        waiting_steps = (work.staleness + 1) * ranks / layout.ranks  # each rank holds its share
    else:
        parts = {"processes": ranks * with_engine}
        ranks_per_pool = layout.engine_tp
        waiting_steps = work.staleness * ranks * layout.engine_tp / layout.ranks  # its replica's

    workers = work.config.reward.workers_on(setup.hardware.cores * ranks_per_pool)
    saves = work.train and work.config.run.saves
    tokens = work.samples(stage) * work.longest(stage)
    parts |= {
        "reward workers": ranks / ranks_per_pool * workers * WORKER_HOST if work.generate else 0,
        **_offloaded(setup),
        "save buffers": ranks * SAVE_HOST if saves else 0,
        "samples": tokens * (ranks * TOKEN_HOST / layout.dp + waiting_steps * WAITING_HOST),
    }
    if setup.split and work.config.rollout.sync_changes:
        own = shard(work.spec, layout, fullest_stage(work.spec, layout)).dense * work.size
        parts["last sync"] = ranks * own + setup.engines_beside * _last_sync(setup)
    if work.frozen_towers:
        parts["frozen tower"] = ranks * 4 * work.frozen_towers
    if work.spec.router:
        parts["routes"] = _routes(setup, tokens, waiting_steps)
    return parts


def _routes(setup: Setup, tokens: float, waiting_steps: float) -> float:
    """The experts that were chosen for a step's `tokens`, and for those that wait."""
    work = setup.work
    layout = setup.layout
    algorithm = work.config.algorithm
    ranks = setup.hardware.local
    if algorithm.routing_replay == "none" or algorithm.supervised:
        return 0
    # A rank has only its own stage's layers.
    received = ranks * tokens / (layout.dp * layout.pp)
    packed = received / layout.cp
    if not algorithm.replays_engine_routes:
        return work.route_bytes * packed

    engines = setup.engines_beside if setup.split else ranks
    generated = 0 if setup.split else tokens * ranks * layout.engine_tp / layout.ranks
    held = generated + tokens * waiting_steps + received + packed
    return work.route_bytes * held + engines * _cached_routes(setup)


def _cached_routes(setup: Setup) -> float:
    """An engine rank keeps the routes of all tokens in its KV cache, for prefix-cache hits."""
    work = setup.work
    if not work.config.algorithm.replays_engine_routes:
        return 0
    tp = setup.layout.engine_tp
    token_bytes = work.kv_held(tp, 1) - work.kv_held(tp, 0)  # without a sequence's states
    return work.route_bytes * setup.kv_bytes / token_bytes


def _offloaded(setup: Setup) -> Parts:
    """The weights and the optimizer state that a node's ranks keep on the host."""
    work = setup.work
    layout = setup.layout
    ranks = setup.hardware.local
    counts = {
        name: work.own_parameters(name, layout, fullest_stage(model, layout))
        for name, model in work.roles.items()
    }
    if not work.train:
        counts = dict.fromkeys(counts, 0)

    parked = sum(count for name, count in counts.items() if name in setup.offload)
    optimizer = 0.0
    if "optimizer" in setup.offload:
        for name in work.order.learners if work.train else ():
            model = work.roles[name]
            stage = fullest_stage(model, layout)
            optimizer += ADAM_BYTES * work.learned(name, layout, stage).optimized(layout)
        if setup.host_step:
            optimizer += _STAGING_BYTES * ADAM_CHUNK * ADAM_SLOTS
    reward_model = work.reward_weights / layout.engine_tp if setup.parks_reward_model else 0
    return {"weights": ranks * (work.size * parked + reward_model), "optimizer": ranks * optimizer}


def engine_host(setup: Setup) -> Parts:
    """The parts on a node that has only engines, if there is one."""
    others = setup.layout.engine_gpus - setup.engines_beside if setup.split else 0
    each = RANK_HOST + ENGINE_HOST + _cached_routes(setup) + _last_sync(setup)
    return {"engines": min(others, setup.hardware.per_node) * each}


def _last_sync(setup: Setup) -> float:
    """The dense weights that an engine rank keeps, so that it can be sent only their changes."""
    work = setup.work
    settings = work.config.rollout
    if not settings.sync_changes:
        return 0
    tp = setup.layout.engine_tp
    engine = "vllm" if settings.engine == "auto" else settings.engine
    is_cut = engine_cuts(work.spec, settings.model_copy(update={"tp": tp, "engine": engine}))
    return shard(work.spec).dense * work.size / (tp if is_cut else 1)


def checkpoint_bytes(work: Workload) -> float:
    """A checkpoint's size: masters and moments, and a reference that a stage has replaced."""
    counts = {name: sum(work.learned(name, Layout())) for name in work.roles}
    size = ADAM_BYTES * sum(counts[name] for name in work.order.learners)
    size += 4 * work.frozen_towers
    if any(stage.reset_reference for stage in work.stages):
        size += work.size * counts.get("reference", 0)
    return size


def save_staging(setup: Setup) -> float:
    """The most that a node copies to spare memory, if an update comes before a save is written."""
    return checkpoint_bytes(setup.work) * setup.hardware.local / setup.hardware.gpus
