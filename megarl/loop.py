"""The training loop. Every rank runs this same program."""

from megarl.callbacks import Callbacks
from megarl.checkpointing import CheckpointManager
from megarl.trainer import Trainer


def train(trainer: Trainer, checkpoints: CheckpointManager, callbacks: Callbacks) -> None:
    monitor = trainer.monitor
    roles = trainer.roles

    def close(step: int) -> None:
        validation = trainer.validate_if_due(step)
        checkpoints.log_saves()
        metrics = monitor.end()
        checkpoints.close_step(step, validation)
        callbacks.on_step(step, metrics, validation)

    step = checkpoints.step  # 0, or a checkpoint's
    trainer.start(step)
    callbacks.on_start(step, trainer.config)
    if checkpoints.unclosed is not None:  # validation before training, or one that a stop cut short
        monitor.begin(step)
        monitor.add(checkpoints.unclosed)
        close(step)

    while not trainer.is_last(step):
        monitor.begin(step + 1)
        checkpoints.save_if_due()  # the step that has ended, in the background
        if callbacks.stop_after(step):
            break
        step += 1

        stage = trainer.begin_stage(step)  # the response limit and the group size
        rollouts = trainer.rollouts.samples(step, stage)  # generated and scored
        callbacks.on_samples(step, rollouts.held)
        trainer.rest_engine()

        batch = trainer.pack(rollouts)  # rewards to every rank, tokens to those that train on them
        roles.score(batch)  # the reference's and the old policy's log-probs, the critic's values
        estimate = roles.estimate(batch)  # advantages
        with checkpoints.updating(step):
            roles.update(batch, estimate, step)
            monitor.kept_samples.wait()  # from here on, a signal may save this step

        trainer.sync_engine(step)
        trainer.record_paces()
        close(step)
    checkpoints.finish()
