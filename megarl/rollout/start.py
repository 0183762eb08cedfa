"""The engines and the reward workers that a config names."""

from megarl.cluster.launch import local_ranks
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.rewards.pool import Pool, RewardPool
from megarl.rollout.engine import Engine
from megarl.rollout.fleet import Colocated, Fleet


def start_engine(config: Config, spec: ModelSpec, backend: Backend, world: World) -> Engine:
    """The engine has no real weights until its first `load_weights`."""
    if config.rollout.engine == "vllm":
        from megarl.rollout.vllm_engine import VllmEngine

        return VllmEngine(config, spec, world)
    from megarl.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(spec, backend.dtype, world.device)


def start_fleet(
    config: Config, spec: ModelSpec, backend: Backend, world: World
) -> tuple[Fleet, Engine | None]:
    """Also the engine inside this rank, if it has one."""
    if config.rollout.gpus:
        from megarl.rollout.remote.fleet import Split

        return Split(config, spec, backend, world), None
    engine, settings = start_engine(config, spec, backend, world), config.rollout
    return Colocated(engine, world, settings.tp, settings.keep_kv_cache), engine


def start_rewards(config: Config, world: World) -> Pool:
    pools = 1 if config.rollout.gpus else max(local_ranks() // config.rollout.tp, 1)
    return RewardPool(config.reward, pools)
