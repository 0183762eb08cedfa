"""The step. Every rank runs this same program."""

from megarl.keeper import Keeper
from megarl.trainer import Trainer


def train(t: Trainer, keeper: Keeper) -> None:
    step = keeper.step  # 0, or a checkpoint's
    t.sync_engine(step)
    t.world.barrier()
    t.world.pulse.starting = False
    if not keeper.closed:  # validation before training, or one that a signal cut short
        t.monitor.begin(step)
        t.monitor.add(keeper.metrics)
        keeper.close_step(step)

    while not t.is_last(step):
        t.monitor.begin(step := step + 1)
        keeper.save_if_due()  # the step before, in the background

        stage = t.begin_stage(step)  # the response limit and the group size
        held = t.source.samples(step, stage)  # generated and scored, on the ranks that made them
        t.rest_engine()

        batch = t.pack(held)  # lengths and rewards to every rank, tokens to those that train
        t.roles.score(batch)  # the reference's and the old policy's log-probs, the critic's values
        estimate = t.roles.estimate(batch)  # advantages
        t.roles.update(batch, estimate, step)
        keeper.mark(step)

        t.sync_engine(step)
        keeper.close_step(step)  # validation and logs
    keeper.finish()
