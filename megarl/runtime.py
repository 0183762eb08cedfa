"""From a checked job to a trainer on this device."""

import itertools
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megarl.callbacks import Callbacks
from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.identity import experiment
from megarl.checkpoint.resume import find_start, set_aside
from megarl.cluster.local import local_ranks, own_cores
from megarl.cluster.preflight import check_agreement, check_gpus_connect, claim
from megarl.cluster.watch import Watch
from megarl.cluster.world import World, join_world, lost_a_rank
from megarl.config.load import flatten
from megarl.config.schema import Config
from megarl.engines.choice import choose_engine, engine_notes
from megarl.job import Job
from megarl.kernels.delta_rule import check_kernels
from megarl.memory.hardware import Hardware, find_card, host_limit, usual_card
from megarl.memory.plan import Plan
from megarl.memory.startup import plan_on_cpus, plan_on_gpus
from megarl.memory.workload import Workload
from megarl.models.backend import Backend, choose_backend
from megarl.monitor.console import say, warn
from megarl.monitor.monitor import Monitor
from megarl.teaching import data_sources, idle_teacher_notes

if TYPE_CHECKING:
    from megarl.trainer import Trainer


def run(job: Job) -> Path:
    """A rank's whole training, from the newest checkpoint if there is one. Returns its folder."""
    settings = job.config.run
    with join_world(settings) as world, Watch(world, settings) as watch:
        job = _same_dir(job, world)
        check_agreement(world, flatten(job.config.model_dump()) | {"the prompts": len(job.train)})
        check_gpus_connect(world)
        job = _with_teacher_notes(job, world)
        with claim(world, job.run_dir, settings.saves) as lock_notes:
            # Nodes can differ, as in their sandboxes, and only rank 0 speaks.
            notes = itertools.chain.from_iterable(world.gather(job.notes + lock_notes))
            _train(replace(job, notes=list(dict.fromkeys(notes))), world, watch)
    return job.run_dir


def _train(job: Job, world: World, watch: Watch) -> None:
    identity = world.from_first(lambda: experiment(job))
    job, start = find_start(job, identity, world)
    if start and _is_the_end(job, start):
        if world.rank == 0:
            _say_finished(job, start)
        return
    config, backend, plan = resolve(job, world)
    # Megatron may be imported only now that it is patched.
    from megarl import loop
    from megarl.checkpointing import CheckpointManager, start_turns

    earlier = world.from_first(lambda: set_aside(job, start))
    if earlier and world.rank == 0:
        say(f"{job.run_dir} held an earlier run, which is now in {earlier}")
    with closing(Monitor(job, config, world, _last_logged(start))) as monitor:
        callbacks = Callbacks(job, world, monitor)
        turns = start_turns(job, world, watch, monitor)
        with _trainer(job, config, backend, plan, world, monitor, turns.begin) as trainer:
            checkpoints = CheckpointManager(trainer, turns, watch, identity, callbacks)
            if start:
                checkpoints.resume(start)
            try:
                loop.train(trainer, checkpoints, callbacks)
            except Exception as error:
                if not lost_a_rank(error):
                    checkpoints.rescue()
                raise
            world.pulse.enter("the end")
            world.pulse.starting = True  # W&B may upload for long
    monitor.say(f"done; for the curves: tensorboard --logdir {shlex.quote(str(job.run_dir))}")


def _say_finished(job: Job, checkpoint: Checkpoint) -> None:
    for note in job.notes:
        warn(note)
    say(
        f"{checkpoint.path} is the end of this run. To train more, raise run.steps or run.epochs; "
        "to start afresh, set run.resume=false."
    )


def _is_the_end(job: Job, checkpoint: Checkpoint) -> bool:
    prompts = checkpoint.state["trainer"]["prompts"]["trained"]
    return bool(checkpoint.state["closed"]) and job.ends(checkpoint.step, prompts)


def _last_logged(start: Checkpoint | None) -> int:
    """The last step whose logs stay."""
    if start is None:
        return -1
    return start.step if start.state["closed"] else start.step - 1


def _same_dir(job: Job, world: World) -> Job:
    """The job with rank 0's run directory. The default one has each rank's own time in it."""
    folder = world.from_first(lambda: job.config.run.dir)
    return replace(job, config=job.config.replace(run={"dir": folder}))


def _with_teacher_notes(job: Job, world: World) -> Job:
    """The job with notes on idle teachers. Only together do the ranks know a replay's sources."""
    if not job.config.teacher.by_source:
        return job
    sources = set[str]().union(*world.gather(data_sources(job)))
    return replace(job, notes=[*job.notes, *idle_teacher_notes(job.config.teacher, sources)])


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
    config = job.config
    gpu = world.device.type == "cuda"
    engine = choose_engine(config, job.spec, gpu, job.needs_engine)
    if gpu and job.needs_engine and world.rank == 0:
        for note in engine_notes(engine, job.spec):
            warn(note)
    if not train:
        config = config.replace(model={"fp8": False})
    backend = choose_backend(config.model, world.device)
    config = config.replace(
        model={"dtype": str(backend.dtype).removeprefix("torch."), "backend": backend.name},
        rollout={"engine": engine},
        parallel={"sequence_parallel": job.layout.sequence_parallel},
    )
    critic = job.critic.spec if job.critic else None
    teachers = tuple(teacher.spec for teacher in job.teachers)
    if any(spec and spec.delta_layers for spec in (job.spec, critic, *teachers)):
        check_kernels(world.device, backend.dtype, train)
    work = Workload(
        config, job.spec, critic, train, job.needs_engine, teachers, job.reward_model, job.adapters
    )
    make_plan = plan_on_gpus if gpu else plan_on_cpus
    plan = make_plan(work, _hardware(world, config), job.layout)
    return config.replace(memory=plan.memory_settings()), backend, plan


def _hardware(world: World, config: Config) -> Hardware:
    """The least that any rank has, so that all make the same plan."""
    has_gpu = world.device.type == "cuda"
    card_name = torch.cuda.get_device_name(world.device) if has_gpu else ""
    ranks = world.gather((world.gpu_bytes, host_limit(), own_cores(), card_name, local_ranks()))
    gpu_bytes, host_bytes, cores, card_name, per_node = map(min, zip(*ranks, strict=True))
    if per_node == world.size:  # engines are counted on this node, as far as it has GPUs for them
        spare = torch.cuda.device_count() - per_node if has_gpu else config.rollout.gpus
        per_node += min(config.rollout.gpus, max(spare, 0))
    card = find_card(card_name) or usual_card(gpu_bytes)
    return Hardware(world.size, gpu_bytes, card, per_node, host_bytes, cores)
