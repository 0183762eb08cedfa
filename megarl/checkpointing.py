"""When a run saves, and what it saves beside the models."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.callbacks import Callbacks
from megarl.checkpoint import state
from megarl.checkpoint.best import BestScore
from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.load import load
from megarl.checkpoint.measure import same_measure
from megarl.checkpoint.saver import Saved, Saver
from megarl.checkpoint.turns import Snapshot, Turns
from megarl.cluster.status import report
from megarl.cluster.watch import Watch
from megarl.cluster.world import World
from megarl.config.algorithm import KL
from megarl.errors import DivergedError, RunError
from megarl.job import Job
from megarl.memory.hardware import GIB
from megarl.monitor.metrics import Metrics
from megarl.monitor.monitor import Monitor
from megarl.trainer import Trainer


def start_turns(job: Job, world: World, watch: Watch, monitor: Monitor) -> Turns:
    keep = job.config.run.keep_checkpoints or sys.maxsize
    root = job.run_dir / "checkpoints"
    carried = None if "actor" in job.adapters else job.carried  # then the base has them
    saver = Saver(root, job.folder, world, keep, world.pulse.tick, carried)
    return Turns(saver, watch, monitor, world.rank)


class CheckpointManager:
    """Resumes a trainer, and saves it when a save is due or the run stops."""

    def __init__(
        self,
        trainer: Trainer,
        turns: Turns,
        watch: Watch,
        experiment: state.State,
        callbacks: Callbacks,
    ) -> None:
        """The trainer calls `turns.begin` before it changes a tensor."""
        job = trainer.job
        self._trainer = trainer
        self._monitor = trainer.monitor
        self._turns = turns
        self._watch = watch
        self._callbacks = callbacks
        self._settings = trainer.config.run
        self._fixed_state = experiment | {
            "origin": job.origin,
            "epoch": job.epoch_prompts,
            "dtype": trainer.config.model.dtype,
        }
        self._best = BestScore(self._settings.best_metric, self._monitor.warn)
        self._save_is_due = False
        self._saves_logged = 0
        self._saves_announced = 0
        self.step = 0  # after which this command starts
        # The metrics of that step so far, unless it has been validated and logged.
        self.unclosed: Metrics | None = {}
        watch.on_stop = self._stop

    def resume(self, checkpoint: Checkpoint) -> None:
        trainer = self._trainer
        saved = checkpoint.state
        with self._monitor.phase("load"):
            load(checkpoint, trainer.roles.by_name, trainer.world.pulse.tick)
        trainer.restore(saved["trainer"])
        kl = trainer.config.algorithm.kl
        if _kl_has_changed(saved, kl):
            trainer.roles.kl_coef = kl.coef
            if kl.target:
                self._monitor.warn(f"algorithm.kl has changed, so its weight is {kl.coef:g} again")
        self.step = checkpoint.step
        self.unclosed = None if saved["closed"] else saved["metrics"]
        if checkpoint.lies_in(trainer.job.run_dir / "checkpoints"):
            if same_measure(saved, self._fixed_state):
                self._best.improves(saved["best"])
            elif saved["best"] is not None:
                self._monitor.warn(
                    "validation or the reward has changed, so the best checkpoint so far no "
                    "longer counts"
                )
            if trainer.world.rank == 0:
                report(f"saved {checkpoint.step}")
        self._monitor.say(f"resuming after step {checkpoint.step}, from {checkpoint.path}")

    @contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Around a step's updates. After them, a stop saves this step."""
        try:
            yield
        except DivergedError:
            # All ranks stop at the same update, so the step's other updates count as skipped.
            if self._turns.changing:
                self._end_turn(step)
            raise
        self._end_turn(step)

    def close_step(self, step: int, validation: Metrics | None) -> None:
        """Call it once the step is validated and logged."""
        score = self._best.score(step, validation) if validation else None
        every = self._settings.save_every
        is_periodic = bool(step and every and step % every == 0)
        self._save_is_due = self._best.improves(score) or is_periodic
        if step and not self._turns.ended:  # an earlier command saved it before it was closed
            self._end_turn(step)
        self._turns.amend(self._state(closed=True), score)

    def save_if_due(self) -> None:
        """Begins to save the last step in the background."""
        limit = self._settings.save_minutes
        minutes = (time.monotonic() - self._turns.last_save_time) / 60
        is_late = self._trainer.world.from_first(lambda: limit is not None and minutes >= limit)
        if self._settings.saves and (self._save_is_due or is_late):
            with self._monitor.phase("save_checkpoint"):
                self._turns.start_save()
                if self._callbacks.await_saves:
                    self._turns.finish_saves()
            self._announce_saves()

    def log_saves(self) -> None:
        """Logs the saves that have ended since the last call."""
        for saved in self._turns.saves()[self._saves_logged :]:
            self._saves_logged += 1
            self._monitor.count("checkpoint/failed", bool(saved.error))
            if saved.error:
                advice = "Training goes on, and the next save tries again."
                self._monitor.warn(f"{_failure(saved)} {advice}")
            else:
                size = saved.bytes / GIB
                self._monitor.add(
                    {"checkpoint/write_s": saved.seconds, "checkpoint/size_gib": size}
                )
                self._monitor.say(_success(saved))

    def finish(self) -> None:
        """Saves the last step."""
        self._trainer.world.pulse.enter("the last save")
        outcome = self._save_and_wait()
        self._announce_saves()
        self._turns.close()
        self._monitor.say(outcome)

    def rescue(self) -> None:
        """After an error on this rank: all ranks save the last finished step, if it is whole."""
        if self._turns.ended and not self._turns.changing:
            self._watch.stop_for_error()
        else:
            self._turns.finish_saves()

    def _announce_saves(self) -> None:
        for saved in self._turns.saves()[self._saves_announced :]:
            self._saves_announced += 1
            if not saved.error:
                self._callbacks.on_save(saved.step, saved.path)

    def _end_turn(self, step: int) -> None:
        self._turns.end(Snapshot(step, self._trainer.roles.saved(), self._state(closed=False)))

    def _state(self, closed: bool) -> state.State:
        metrics = {} if closed else json.loads(json.dumps(self._monitor.metrics, default=float))
        return self._fixed_state | {
            "closed": closed,
            "metrics": metrics,
            "best": self._best.value,
            "trainer": self._trainer.state(),
        }

    def _save_and_wait(self) -> str:
        if not self._settings.saves:
            return "nothing is saved (run.save_every=0)"
        self._turns.start_save()
        saves = self._turns.finish_saves()
        if not saves:
            return "it had trained nothing new"
        if saves[-1].error:  # on all ranks alike, and perhaps hours ago
            self._turns.retry_save()
            saves = self._turns.finish_saves()
        if saves[-1].error:
            raise RunError(_failure(saves[-1]))
        return _success(saves[-1])

    def _stop(self, turn: int) -> str:
        """Saves for the watch, on its thread, and says how to go on."""
        if self._settings.saves:
            self._turns.wait_for(turn)
        sentences = [f"{self._save_and_wait()}.", self._monitor.guard.losses()]
        if self._settings.saves and (self._turns.ended or self.step):
            keys = shlex.quote(f"run.dir={self._trainer.job.run_dir}")
            if self._settings.resume is False:
                keys += " run.resume=auto"
            sentences.append(f"To go on, run the same command with {keys}")
        return " ".join(filter(None, sentences))


def _kl_has_changed(saved: state.State, kl: KL) -> bool:
    """A key that the checkpoint's release lacked is no reason to forget the adapted weight."""
    settings = kl.model_dump(mode="json")
    earlier = saved["config"]["algorithm"]["kl"]
    return any(earlier.get(key, value) != value for key, value in settings.items())


def _success(saved: Saved) -> str:
    return f"saved {saved.path} in {saved.seconds:.1f} s"


def _failure(saved: Saved) -> str:
    return f"Step {saved.step} was not saved: {saved.error}. Earlier checkpoints are untouched."
