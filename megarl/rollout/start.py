"""The engine that a config names."""

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.rollout.engine import Engine


def start_engine(config: Config, spec: ModelSpec, backend: Backend, world: World) -> Engine:
    """The engine has no real weights until its first `load_weights`."""
    if config.rollout.engine == "vllm":
        from megarl.rollout.vllm_engine import VllmEngine

        return VllmEngine(config, spec, world)
    from megarl.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(spec, backend.dtype, world.device)
