"""Starts the engines and the reward workers that a config names."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch.distributed as dist

from megarl.cluster.local import local_ranks
from megarl.cluster.ray_connect import attach
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.engines.engine import Engine
from megarl.errors import InputError
from megarl.job import Job
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.models.stored import weights_digest
from megarl.reshard.expert_weights import replica_shards
from megarl.rewards.pool import Pool, RewardPool
from megarl.rollout.calls import StopStrings
from megarl.rollout.episodes.host import EpisodeHost
from megarl.rollout.fleet import Colocated, Fleet

if TYPE_CHECKING:
    from megarl.rollout.reward_model import RewardModel


def start_engine(config: Config, spec: ModelSpec, backend: Backend, world: World) -> Engine:
    """Starts an engine in this process. It has no real weights until its first `load_weights`."""
    if config.rollout.engine == "vllm":
        from megarl.engines.vllm_engine import VllmEngine

        return VllmEngine(config, spec, world)
    if config.rollout.engine == "vllm_portable":
        from megarl.engines.vllm_portable import PortableEngine

        return PortableEngine(config, spec, world)
    from megarl.engines.embedded import EmbeddedEngine

    tp = config.rollout.tp
    fp8_tp = tp if config.rollout.fp8 else None
    if spec.router is None:
        return EmbeddedEngine(spec, backend.dtype, world.device, fp8_tp=fp8_tp)
    shard = replica_shards(spec, config.rollout)[world.rank % tp]
    replica = None
    if tp > 1:
        replica, _ = dist.new_subgroups(tp, timeout=world.timeout)
    records_routes = config.algorithm.replays_engine_routes
    return EmbeddedEngine(spec, backend.dtype, world.device, shard, replica, records_routes, fp8_tp)


def start_fleet(
    job: Job, config: Config, backend: Backend, world: World
) -> tuple[Fleet, Engine | None]:
    """Starts all the engines. Returns the fleet, and this rank's own engine if it has one.

    `config` is the job's, resolved.
    """
    settings = config.rollout
    stops = None
    if settings.stop or settings.has_episodes:
        stops = StopStrings(job.tokenizer.decode_prompt, settings.stop)
    episodes = None
    if settings.has_episodes and world.rank % _ranks_per_worker(config) == 0:
        episodes = EpisodeHost(config, job.tokenizer.folder)
    if settings.gpus:
        from megarl.rollout.remote.adapters import AdaptedBase
        from megarl.rollout.remote.fleet import Split

        base = None
        if config.sends_adapters:
            adapters = job.adapters["actor"].adapters
            base = AdaptedBase(job.weights, weights_digest(job.weights), adapters)
        return Split(config, job.spec, backend, world, stops, episodes, base), None
    engine = start_engine(config, job.spec, backend, world)
    return Colocated(engine, world, settings, stops, episodes), engine


def _ranks_per_worker(config: Config) -> int:
    """In a split run every rank has workers, and in a colocated one each replica's first rank."""
    return 1 if config.rollout.gpus else config.rollout.tp


def start_reward_model(
    job: Job, config: Config, backend: Backend, world: World
) -> "RewardModel | None":
    """Loads the job's reward model, if this rank scores. `config` is the job's, resolved."""
    if job.reward_model is None or world.rank % _ranks_per_worker(config):
        return None
    from megarl.rollout.reward_model import RewardModel

    # Beside split engines it scores all the time.
    offloaded = "reward_model" in config.memory.offloaded and not config.rollout.gpus
    limit = config.reward.model.max_tokens
    return RewardModel(
        job.reward_model, limit, backend.dtype, world.device, offloaded, world.pulse.tick
    )


def start_rewards(config: Config, world: World) -> Pool:
    """Starts this rank's reward pool, which has work only if the rank scores."""
    ranks_per_pool = _ranks_per_worker(config)
    index = world.rank // ranks_per_pool
    pools = world.size // ranks_per_pool
    settings = config.reward.divided(index, pools, share_workers=config.rollout.gpus > 0)
    scores_here = world.rank % ranks_per_pool == 0
    if settings.nodes == "local" or not scores_here:
        pools_on_node = max(local_ranks() // ranks_per_pool, 1)
        return RewardPool(settings, pools_on_node)
    if not os.environ.get("RAY_ADDRESS"):
        raise InputError(
            f"reward.nodes={settings.nodes} needs a Ray cluster. Add --ray auto, or set "
            "RAY_ADDRESS, or use reward.nodes=local."
        )
    with ExitStack() as connection:
        connection.enter_context(attach())
        from megarl.rollout.remote.rewards import ClusterPool

        pool = ClusterPool(settings, index, pools)
        pool.connection = connection.pop_all()
        return pool
