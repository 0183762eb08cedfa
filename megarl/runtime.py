"""From a checked job to a trainer on this device."""

import importlib.metadata
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.identity import experiment
from megarl.checkpoint.resume import find_start, set_aside
from megarl.cluster.local import local_ranks, own_cores
from megarl.cluster.preflight import check_agreement, check_gpus_connect, claim
from megarl.cluster.watch import Watch
from megarl.cluster.world import World, join_world, lost_a_rank
from megarl.config.load import flatten
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.job import Job
from megarl.memory.hardware import Hardware, find_card, host_limit, usual_card
from megarl.memory.plan import Plan
from megarl.memory.startup import plan_on_cpus, plan_on_gpus
from megarl.memory.workload import Workload
from megarl.models.backend import Backend, choose_backend
from megarl.monitor.console import say, warn
from megarl.monitor.monitor import Monitor

if TYPE_CHECKING:
    from megarl.trainer import Trainer

VLLM_VERSION = "0.26.0"  # the engine drives its scheduler and model runner, which change often


def run(job: Job) -> None:
    """A rank's whole training, from the newest checkpoint if there is one."""
    settings = job.config.run
    with join_world(settings) as world, Watch(world, settings) as watch:
        job = _same_dir(job, world)
        check_agreement(world, flatten(job.config.model_dump()) | {"the prompts": len(job.train)})
        check_gpus_connect(world)
        with claim(world, job.run_dir, settings.saves) as notes:
            # Nodes can differ, as in their sandboxes, and only rank 0 speaks.
            heard = dict.fromkeys(note for own in world.gather(job.notes + notes) for note in own)
            _train(replace(job, notes=list(heard)), world, watch)


def _train(job: Job, world: World, watch: Watch) -> None:
    speak = say if world.rank == 0 else lambda text: None
    identity = world.from_first(lambda: experiment(job))
    job, start = find_start(job, identity, world)
    if start and _is_the_end(job, start):
        for note in job.notes if world.rank == 0 else ():
            warn(note)
        speak(
            f"{start.path} is the end of this run. To train more, raise run.steps or run.epochs; "
            "to start afresh, set run.resume=false."
        )
        return
    config, backend, plan = resolve(job, world)
    # Megatron may be imported only now that it is patched.
    from megarl import loop
    from megarl.checkpointing import CheckpointManager, start_turns

    earlier = world.from_first(lambda: set_aside(job, start))
    if earlier:
        speak(f"{job.run_dir} held an earlier run, which is now in {earlier}")
    with closing(Monitor(job, config, world, _last_logged(start))) as monitor:
        turns = start_turns(job, world, watch, monitor)
        with _trainer(job, config, backend, plan, world, monitor, turns.begin) as trainer:
            checkpoints = CheckpointManager(trainer, turns, watch, identity)
            if start:
                checkpoints.resume(start)
            try:
                loop.train(trainer, checkpoints)
            except Exception as error:
                if not lost_a_rank(error):
                    checkpoints.rescue()
                raise
            world.pulse.enter("the end")
            world.pulse.starting = True  # W&B may upload for long
    speak(f"done; for the curves: tensorboard --logdir {shlex.quote(str(job.run_dir))}")


def _is_the_end(job: Job, checkpoint: Checkpoint) -> bool:
    prompts = checkpoint.state["trainer"]["prompts"]["trained"]
    return bool(checkpoint.state["closed"]) and job.ends(checkpoint.step, prompts)


def _last_logged(start: Checkpoint | None) -> int:
    """The last step whose logs stay."""
    if start is None:
        return -1
    return start.step if start.state["closed"] else start.step - 1


def _same_dir(job: Job, world: World) -> Job:
    """The default has each rank's own time in it."""
    return replace(job, config=job.config.replace(run={"dir": world.gather(job.config.run.dir)[0]}))


@contextmanager
def running(job: Job, world: World) -> Iterator["Trainer"]:
    """A trainer that writes nothing."""
    config, backend, plan = resolve(job, world)
    with _trainer(job, config, backend, plan, world, Monitor(job, config, world)) as trainer:
        yield trainer


@contextmanager
def _trainer(
    job: Job,
    config: Config,
    backend: Backend,
    plan: Plan,
    world: World,
    monitor: Monitor,
    before_change: Callable[[], None] = lambda: None,
) -> Iterator["Trainer"]:
    from megarl.cluster.groups import form_groups
    from megarl.trainer import Trainer

    with form_groups(world, job.layout) as groups:
        trainer = Trainer(job, config, backend, plan, groups, monitor, before_change)
        with closing(trainer):
            yield trainer


def resolve(job: Job, world: World, train: bool = True) -> tuple[Config, Backend, Plan]:
    """The job's config with each `auto` decided. Megatron may be imported after this."""
    config, gpu = job.config, world.device.type == "cuda"
    engine = config.rollout.engine
    if engine == "auto":
        engine = "vllm" if gpu else "embedded"
    if engine == "vllm" and not gpu:
        raise InputError("rollout.engine=vllm needs a GPU. Use rollout.engine=embedded.")
    if engine == "vllm" and job.needs_engine:
        _check_vllm()
    backend = choose_backend(config.model, world.device)
    config = config.replace(
        model={"dtype": str(backend.dtype).removeprefix("torch."), "backend": backend.name},
        rollout={"engine": engine},
        parallel={"sequence_parallel": job.layout.sequence_parallel},
    )
    critic = job.critic[0] if job.critic else None
    work = Workload(config, job.spec, critic, train, job.needs_engine)
    plan = (plan_on_gpus if gpu else plan_on_cpus)(work, _hardware(world, config), job.layout)
    return config.replace(memory=plan.memory_settings()), backend, plan


def _hardware(world: World, config: Config) -> Hardware:
    """The least that any rank has, so that all make the same plan."""
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
    ranks = world.gather((world.gpu_bytes, host_limit(), own_cores(), name, local_ranks()))
    gpu, host, cores, name, local = (min(column) for column in zip(*ranks, strict=True))
    if local == world.size:  # engines are counted on this node, as far as it shows GPUs for them
        spare = torch.cuda.device_count() - local if name else config.rollout.gpus
        local += min(config.rollout.gpus, max(spare, 0))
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
