"""The step. Every rank runs this same program."""

from megarl.checkpointing import CheckpointManager
from megarl.trainer import Trainer


def train(trainer: Trainer, checkpoints: CheckpointManager) -> None:
    monitor = trainer.monitor
    roles = trainer.roles

    def close(step: int) -> None:
        validation = trainer.validate_if_due(step)
        checkpoints.log_saves()
        monitor.end()
        checkpoints.close_step(step, validation)

    step = checkpoints.step  # 0, or a checkpoint's
    trainer.start(step)
    if checkpoints.unclosed is not None:  # validation before training, or one that a stop cut short
        monitor.begin(step)
        monitor.add(checkpoints.unclosed)
        close(step)

    while not trainer.is_last(step):
        step += 1
        monitor.begin(step)
        checkpoints.save_if_due()  # the step before, in the background

        stage = trainer.begin_stage(step)  # the response limit and the group size
        held = trainer.rollouts.samples(step, stage)  # generated and scored, where they were made
        trainer.rest_engine()

        batch = trainer.pack(held)  # lengths and rewards to every rank, tokens to those that train
        roles.score(batch)  # the reference's and the old policy's log-probs, the critic's values
        estimate = roles.estimate(batch)  # advantages
        with checkpoints.updating(step):
            roles.update(batch, estimate, step)

        trainer.sync_engine(step)
        close(step)
    checkpoints.finish()
