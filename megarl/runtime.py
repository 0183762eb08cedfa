"""From a checked job to a trainer on this device."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from megarl.cluster.launch import local_ranks, own_cores
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.job import Job
from megarl.memory.hardware import Hardware, find_card, host_limit, usual_card
from megarl.memory.plan import Plan
from megarl.memory.setup import Workload
from megarl.memory.workload import plan_on_cpus, plan_on_gpus
from megarl.models.backend import Backend, choose_backend
from megarl.monitor.monitor import Monitor

if TYPE_CHECKING:
    from megarl.trainer import Trainer

VLLM_VERSION = "0.26.0"  # the engine drives its scheduler and model runner, which change often


@contextmanager
def running(job: Job, world: World, record: bool = True) -> Iterator["Trainer"]:
    """With `record`, the run directory is written."""
    run_dir = world.gather(job.config.run.dir)[0]  # the default has each rank's own time in it
    job = replace(job, config=job.config.replace(run={"dir": run_dir}))
    config, backend, plan = resolve(job, world)
    from megarl.cluster.groups import form_groups  # only now that Megatron is patched
    from megarl.trainer import Trainer

    with (
        closing(Monitor(job, config, world, record)) as monitor,
        form_groups(world, job.layout) as groups,
    ):
        trainer = Trainer(job, config, backend, plan, groups, monitor)
        with closing(trainer.source):
            yield trainer


def resolve(job: Job, world: World, train: bool = True) -> tuple[Config, Backend, Plan]:
    """The job's config with each `auto` decided. Megatron may be imported after this."""
    config, gpu = job.config, world.device.type == "cuda"
    engine = config.rollout.engine
    if engine == "auto":
        engine = "vllm" if gpu else "embedded"
    if engine == "vllm" and not gpu:
        raise InputError("rollout.engine=vllm needs a GPU. Use rollout.engine=embedded.")
    if engine == "vllm":
        _check_vllm()
    backend = choose_backend(config.model, world.device)
    config = config.replace(
        model={"dtype": str(backend.dtype).removeprefix("torch."), "backend": backend.name},
        rollout={"engine": engine},
        parallel={"sequence_parallel": job.layout.sequence_parallel},
    )
    critic, generate = job.critic[0] if job.critic else None, bool(job.val) or not job.replay
    work = Workload(config, job.spec, critic, train, generate)
    plan = (plan_on_gpus if gpu else plan_on_cpus)(work, _hardware(world), job.layout)
    return config.replace(memory=plan.memory_settings()), backend, plan


def _hardware(world: World) -> Hardware:
    """The least that any rank has, so that all make the same plan."""
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
    ranks = world.gather((world.gpu_bytes, host_limit(), own_cores(), name, local_ranks()))
    gpu, host, cores, name, local = (min(column) for column in zip(*ranks, strict=True))
    return Hardware(world.size, gpu, find_card(name) or usual_card(gpu), local, host, cores)


def _check_vllm() -> None:
    try:
        found = importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != VLLM_VERSION:
        raise InputError(
            f"megarl needs vLLM {VLLM_VERSION}, and found {found}. Install the extra `gpu` "
            "(docs/install.md), or accept far slower generation with rollout.engine=embedded."
        )
