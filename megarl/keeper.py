"""When a run saves, and what it saves beside the models.

The trained state stands still from the end of one step's updates until the next step's first.
A signal at any time in between saves it from another thread, while the main thread goes on.
"""

import json
import re
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from megarl.checkpoint.folder import Checkpoint
from megarl.checkpoint.load import load
from megarl.checkpoint.resume import identity
from megarl.checkpoint.saver import Saved, Saver
from megarl.cluster.status import report
from megarl.cluster.watch import Watch
from megarl.errors import InputError, RunError, did_you_mean
from megarl.job import model_folder
from megarl.memory.hardware import GIB
from megarl.trainer import Trainer

_CORE = re.compile(r"val-core/.*/mean@[0-9]+")


@dataclass(frozen=True)
class _Mark:
    turn: int
    step: int
    state: dict[str, Any]
    score: float | None = None


class Keeper:
    def __init__(self, trainer: Trainer, watch: Watch, start: Checkpoint | None) -> None:
        self._t, self._gate, self._settings = trainer, watch.gate, trainer.config.run
        job, world = trainer.job, trainer.world
        root, keep = job.run_dir / "checkpoints", self._settings.keep_checkpoints or sys.maxsize
        self._saver = Saver(
            root, model_folder(job.config.model.path), world, keep, world.pulse.tick
        )
        self._fixed: dict[str, Any] = {"origin": job.origin, "epoch": job.epoch_prompts}
        self._fixed["identity"] = world.from_first(lambda: identity(job))
        # As asked for, so that an `auto` compares equal on other hardware.
        self._fixed["config"] = job.config.model_dump(mode="json")
        self._fixed["dtype"] = trainer.config.model.dtype
        val = [Path(name).name for name in job.config.data.val]
        self._fixed["measure"] = [self._settings.best_metric, val, self._fixed["config"]["eval"]]
        self.step, self.closed, self.metrics = 0, False, dict[str, float]()
        self._best: float | None = None
        if start:
            self._resume(start, own=start.lies_in(root))
        self._changed = threading.Condition()  # guards the next two lines
        self._mark, self._saved_turn, self._started = _Mark(0, self.step, {}), 0, 0
        self._ended: list[Saved] = []
        self._told, self._due, self._saved_at = 0, False, time.monotonic()
        trainer.before_change, watch.on_stop = self._before_change, self._stop

    def _resume(self, start: Checkpoint, own: bool) -> None:
        t, state = self._t, start.state
        with t.monitor.phase("load"):
            load(start, t.roles.by_name, t.world.pulse.tick)
        t.restore(state["trainer"])
        if state["config"]["algorithm"]["kl"] != self._fixed["config"]["algorithm"]["kl"]:
            t.roles.kl_coef = t.config.algorithm.kl.coef
        self.step, self.closed, self.metrics = start.step, state["closed"], state["metrics"]
        if own and state["measure"] == self._fixed["measure"]:
            self._best = state["best"]
        elif own and state["best"] is not None:
            t.monitor.warn("validation has changed, so the best checkpoint so far no longer counts")
        t.monitor.say(f"resuming after step {start.step}, from {start.path}")
        if own and t.world.rank == 0:
            report(f"saved {start.step}")

    def mark(self, step: int) -> None:
        """The step's updates are done."""
        self._gate.enter(turn := self._mark.turn + 1)
        with self._changed:
            self._mark = _Mark(turn, step, self._state(False))
            self._changed.notify_all()

    def close_step(self, step: int) -> None:
        """Validates if that is due, and logs the step."""
        t = self._t
        t.validate_if_due(step)
        self._tell()
        t.monitor.end()
        score, every = self._score(step, t.monitor.metrics), self._settings.save_every
        self._due = bool(step and every and step % every == 0)
        if score is not None and (self._best is None or score > self._best):
            self._best, self._due = score, True
        if step and not self._mark.turn:  # a signal had come before this, in an earlier attempt
            self.mark(step)
        with self._changed:
            self._mark = replace(self._mark, state=self._state(True), score=score)

    def save_if_due(self) -> None:
        minutes = (time.monotonic() - self._saved_at) / 60
        late = self._t.world.gather(minutes >= (self._settings.save_minutes or minutes + 1))[0]
        if self._settings.saves and (self._due or late):
            with self._t.monitor.phase("save_checkpoint"):
                self._save()

    def finish(self) -> None:
        self._t.world.pulse.enter("the last save")
        outcome = self._save_and_wait()
        self._gate.enter(self._mark.turn + 1)  # from here on, a signal comes too late
        self._t.monitor.say(outcome)

    def rescue(self) -> None:
        """After an error on this rank. A save that is under way, or asked for, still ends."""
        turn, signalled = self._gate.read()
        if signalled and turn == self._mark.turn:
            threading.Event().wait()  # the watch's thread saves, and ends the process
        self._saver.finish()
        self._collect()

    def _state(self, closed: bool) -> dict[str, Any]:
        metrics = {} if closed else json.loads(json.dumps(self._t.monitor.metrics, default=float))
        own = {"closed": closed, "metrics": metrics, "best": self._best}
        return self._fixed | own | {"trainer": self._t.state()}

    def _score(self, step: int, metrics: dict[str, float]) -> float | None:
        core = [value for tag, value in metrics.items() if _CORE.fullmatch(tag)]
        if (wanted := self._settings.best_metric) and core and wanted not in metrics:
            tags = [tag for tag in metrics if tag.startswith("val-")]
            fact = f"run.best_metric is {wanted}, and validation gives {', '.join(tags)}."
            if not step:
                raise InputError(fact + did_you_mean(wanted, tags))
            self._t.monitor.warn(fact)  # too late to stop for it
            return None
        if not (step and core):
            return None
        return float(metrics[wanted]) if wanted else fmean(core)

    def _before_change(self) -> None:
        self._gate.enter(self._mark.turn + 1)
        if len(self._collect()) < self._started:
            with self._t.monitor.timed("save_checkpoint"):
                self._saver.settle()

    def _save(self) -> None:
        """Each turn once, by whichever thread comes first. So all ranks save the same turns."""
        with self._changed:
            if (mark := self._mark).turn > self._saved_turn:
                self._saver.start(mark.step, self._t.roles.saved(), mark.state, mark.score)
                self._saved_turn, self._saved_at = mark.turn, time.monotonic()
                self._started += 1

    def _collect(self) -> list[Saved]:
        with self._changed:
            for saved in self._saver.take():
                self._ended.append(saved)
                if not saved.error and self._t.world.rank == 0:
                    report(f"saved {saved.step}")
            return list(self._ended)

    def _tell(self) -> None:
        ended, monitor = self._collect(), self._t.monitor
        for saved in ended[self._told :]:
            monitor.count("checkpoint/failed", bool(saved.error))
            if saved.error:
                monitor.warn(f"{_failure(saved)} Training goes on, and the next save tries again.")
            else:
                size = saved.bytes / GIB
                monitor.add({"checkpoint/write_s": saved.seconds, "checkpoint/size_gib": size})
                monitor.say(f"saved {saved.path} in {saved.seconds:.1f} s")
        self._told = len(ended)

    def _save_and_wait(self) -> str:
        if not self._settings.saves:
            return "nothing is saved (run.save_every=0)"
        self._save()
        self._saver.finish()
        if not (ended := self._collect()):
            return "it had trained nothing new"
        if ended[-1].error:
            raise RunError(_failure(ended[-1]))
        return f"saved {ended[-1].path} in {ended[-1].seconds:.1f} s"

    def _stop(self, turn: int) -> str:
        """On the watch's thread. If the ranks have begun to change the state, they finish that."""
        with self._changed:
            self._changed.wait_for(lambda: self._mark.turn >= turn or not self._settings.saves)
        return self._save_and_wait()


def _failure(saved: Saved) -> str:
    return f"Step {saved.step} was not saved: {saved.error}. Earlier checkpoints are untouched."
