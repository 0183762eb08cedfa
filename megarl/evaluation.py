"""Validation alone: an engine with a folder's weights, and no trainer."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from torch import Tensor

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.job import Job
from megarl.models.backend import Backend
from megarl.models.merged import MergedFiles
from megarl.models.peft_folder import Start
from megarl.monitor.metrics import Metrics
from megarl.monitor.monitor import Monitor
from megarl.rollout.manager import RolloutManager, Validation
from megarl.rollout.start import start_fleet, start_reward_model


def evaluate(
    job: Job, config: Config, backend: Backend, world: World, samples: Path | None
) -> Metrics:
    """Validates once, and writes the samples to `samples` if that is given.

    `config` is the job's, resolved.
    """
    monitor, validation = validate(job, config, backend, world)
    if samples:
        monitor.keep_validation(validation.held, samples)
    return monitor.metrics | validation.metrics


def validate(
    job: Job, config: Config, backend: Backend, world: World
) -> tuple[Monitor, Validation]:
    """Without a length limit of its own, it takes the last stage's."""

    def weights() -> Iterator[dict[str, Tensor]]:
        adapters, readers, _ = job.adapters.get("actor", Start({}, {}, []))
        adapters = adapters if readers else {}  # new ones change nothing
        files = MergedFiles(
            job.spec,
            job.weights,
            adapters,
            lambda name: readers[name](),
            backend.dtype,
            world.device,
        )
        for name in job.weights:
            yield {name: files.whole(name)}

    monitor = Monitor(job, config, world)
    for note in job.notes:
        monitor.warn(note)
    fleet, _ = start_fleet(job, config, backend, world)
    with closing(fleet):
        model = start_reward_model(job, config, backend, world)
        with closing(RolloutManager(job, fleet, world, monitor, reward_model=model)) as rollouts:
            rollouts.load_weights(weights(), 0)
            validation = rollouts.validate(config.rollout.stages[-1])
    return monitor, validation
