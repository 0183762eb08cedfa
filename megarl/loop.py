"""The step. Every rank runs this same program."""

import shlex

from megarl.cluster.world import join_world
from megarl.job import Job
from megarl.runtime import running
from megarl.trainer import Trainer


def run(job: Job) -> None:
    with join_world() as world, running(job, world) as trainer:
        train(trainer)
        trainer.monitor.say(
            f"done; for the curves: tensorboard --logdir {shlex.quote(str(job.run_dir))}"
        )


def train(t: Trainer) -> None:
    config, monitor = t.config, t.monitor
    t.sync_engine()
    if t.job.val and config.eval.before_training:
        monitor.begin(0)
        t.source.validate(0, t.stages.now)
        monitor.end()

    for step in range(1, t.job.steps + 1):
        monitor.begin(step)
        stage = t.begin_stage(step)  # the response limit and the group size
        held = t.source.samples(step, stage)  # generated and scored, on the ranks that made them
        t.rest_engine()

        batch = t.pack(held)  # lengths and rewards to every rank, tokens to those that train
        t.score(batch)  # the reference's and the old policy's log-probs, the critic's values
        t.estimate(batch)  # advantages
        t.update(batch, step)

        t.sync_engine()
        last = step == t.job.steps or t.source.exhausted
        if t.job.val and (last or step % (config.run.eval_every or t.job.steps) == 0):
            t.source.validate(step, stage)
        monitor.end()
        if last:
            break
