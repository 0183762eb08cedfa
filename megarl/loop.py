"""The step. Every rank runs this same program."""

from megarl.algorithms.advantages import grpo
from megarl.algorithms.schedules import lr_factor
from megarl.rollout.source import summarise
from megarl.trainer import Trainer


def train(t: Trainer) -> None:
    config, steps, monitor = t.config, t.job.steps, t.monitor
    t.sync_engine()
    if t.job.val:
        monitor.begin(0)
        t.source.validate(0)
        monitor.end()

    for step in range(1, steps + 1):
        monitor.begin(step)
        held = t.source.samples(step)  # generated and scored, on the ranks that made them
        t.rest_engine()

        with monitor.phase("adv"):
            batch = summarise(held, t.world)  # lengths and rewards, on every rank
            advantages = grpo([s.reward for s in batch], [s.key.group for s in batch])
        with monitor.phase("pack"):
            updates = t.pack(held, batch, advantages)
        with monitor.phase("log"):
            monitor.add_batch(held, batch, advantages)

        t.score(updates)  # the reference's log-probs, and the old policy's
        t.update(updates, config.optimizer.lr * lr_factor(config.optimizer.schedule, step, steps))

        t.sync_engine()
        if t.job.val and (step == steps or step % (config.run.eval_every or steps) == 0):
            t.source.validate(step)
        monitor.end()
