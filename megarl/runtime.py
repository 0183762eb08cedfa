"""The choices that depend on the device: back end, engine, and the memory settings."""

import importlib.util

import torch

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.job import Job
from megarl.memory.auto import resolve_memory
from megarl.models.backend import Backend, choose_backend
from megarl.models.spec import ModelSpec
from megarl.rollout.engine import Engine


def resolve(job: Job, world: World) -> tuple[Config, Backend]:
    """The job's config with each `auto` decided. Megatron may be imported after this."""
    config, gpu = job.config, world.device.type == "cuda"
    engine = config.rollout.engine
    if engine == "auto":
        engine = "vllm" if gpu else "embedded"
    if engine == "vllm" and not gpu:
        raise InputError("rollout.engine=vllm needs a GPU. Use rollout.engine=embedded.")
    if engine == "vllm" and importlib.util.find_spec("vllm") is None:
        raise InputError(
            "vLLM is not installed. Install megarl's extra `gpu` (docs/install.md), "
            "or accept far slower generation with rollout.engine=embedded."
        )
    backend = choose_backend(config.model, world.device)
    config = config.replace(
        model={"dtype": str(backend.dtype).removeprefix("torch."), "backend": backend.name},
        rollout={"engine": engine},
        parallel={"sequence_parallel": job.layout.sequence_parallel},
    )
    size = None
    if gpu:
        size = min(world.gather(torch.cuda.get_device_properties(world.device).total_memory))
    return config.replace(memory=resolve_memory(config, job.spec, job.layout, size)), backend


def start_engine(config: Config, spec: ModelSpec, backend: Backend, world: World) -> Engine:
    """The engine has no real weights until its first `load_weights`."""
    if config.rollout.engine == "vllm":
        from megarl.rollout.vllm_engine import VllmEngine

        return VllmEngine(config, spec, world)
    from megarl.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(spec, backend.dtype, world.device)
