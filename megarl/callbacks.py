"""Users' callbacks: checking them, and calling them on rank 0."""

import inspect
import threading
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl import events
from megarl.config.functions import load_name
from megarl.config.schema import Config
from megarl.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from megarl.cluster.world import World
    from megarl.data.sample import Sample
    from megarl.job import Job
    from megarl.monitor.monitor import Monitor

HOOKS = ("on_start", "on_samples", "on_validation", "on_step", "on_save")


def check_callback(callback: object, label: str) -> None:
    """Refuses an object or a class that megarl would never call, or could not."""
    for name in dir(callback):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            raise InputError(
                f"{label} has {name}, which megarl never calls. Its events are {', '.join(HOOKS)}."
                + did_you_mean(name, HOOKS)
            )
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if not hooks:
        raise InputError(f"{label} is no callback. Give a class with any of {', '.join(HOOKS)}.")
    is_class = isinstance(callback, type)
    if is_class and not _accepts(callback, 0):
        raise InputError(f"{label} is a class that needs arguments. Give an instance of it.")
    for hook in hooks:
        method = getattr(callback, hook)
        if inspect.iscoroutinefunction(method):
            raise InputError(f"{label}: {hook} is async. Make it a plain method.")
        takes_self = is_class and inspect.isfunction(inspect.getattr_static(callback, hook))
        if not _accepts(method, 2 if takes_self else 1):
            raise InputError(f"{label}: {hook} must be a method like {hook}(self, event).")


def _accepts(function: Any, count: int) -> bool:
    """Whether it can be called with this many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def load_callbacks(references: Sequence[str]) -> list[object]:
    """The classes and instances that `run.callbacks` names, checked."""
    callbacks = []
    for reference in references:
        if ":" not in reference:
            raise InputError(f"run.callbacks: {reference} names no class. Write file.py:Name.")
        callback = load_name(reference, "run.callbacks")
        check_callback(callback, f"run.callbacks: {reference}")
        callbacks.append(callback)
    return callbacks


class Callbacks:
    """Sends a run's events to its callbacks. Every rank makes the same calls."""

    def __init__(self, job: "Job", world: "World", monitor: "Monitor") -> None:
        self._job = job
        self._world = world
        self._monitor = monitor
        self._stop_flag = threading.Event()
        self._callbacks: list[Any] = []
        self._hooks = world.from_first(self._create_callbacks)

    def _create_callbacks(self) -> set[str]:
        """Returns the hooks that any of them has."""
        for callback in self._job.callbacks:
            self._callbacks.append(callback() if isinstance(callback, type) else callback)
        return {hook for hook in HOOKS for callback in self._callbacks if hasattr(callback, hook)}

    @property
    def await_saves(self) -> bool:
        """Whether the run waits for each save, so that `on_save` can stop it at that step."""
        return "on_save" in self._hooks

    def stop_after(self, step: int) -> bool:
        """Whether a callback has asked to stop, which all ranks learn here."""
        if not self._hooks or not self._world.from_first(self._stop_flag.is_set):
            return False
        self._monitor.say(f"a callback has stopped the run after step {step}")
        return True

    def on_start(self, step: int, config: Config) -> None:
        settings = config.model_dump(mode="json")
        self._send("on_start", events.StartEvent, step, config=settings, steps=self._job.steps)

    def on_samples(self, step: int, held: Sequence["Sample"]) -> None:
        if "on_samples" in self._hooks:
            parcels = self._world.gather_to_first([self._readable(sample) for sample in held])
            samples = sorted(chain.from_iterable(parcels), key=attrgetter("group", "member"))
            self._send("on_samples", events.SamplesEvent, step, samples=samples)

    def on_step(
        self, step: int, metrics: dict[str, float], validation: dict[str, float] | None
    ) -> None:
        """Step 0 trains nothing, and has at most a validation."""
        if validation is not None:
            self._send("on_validation", events.ValidationEvent, step, metrics=dict(validation))
        if step:
            self._send("on_step", events.StepEvent, step, metrics=dict(metrics))

    def on_save(self, step: int, path: Path) -> None:
        self._send("on_save", events.SaveEvent, step, path=path)

    def _send(self, hook: str, kind: type[events.Event], step: int, **fields: Any) -> None:
        event = kind(step, self._job.run_dir, self._stop_flag, **fields)
        for callback in self._callbacks:
            if hasattr(callback, hook):
                self._world.pulse.enter(f"step {step} {type(callback).__name__}.{hook}")
                getattr(callback, hook)(event)

    def _readable(self, sample: "Sample") -> events.ScoredSample:
        tokenizer = self._job.tokenizer
        return events.ScoredSample(
            group=sample.key.group,
            member=sample.key.member,
            data_source=sample.data_source,
            prompt=tokenizer.decode_prompt(sample.prompt_ids),
            response=tokenizer.decode_response(sample.response_ids),
            reward=sample.reward,
            extras=dict(sample.extras),
            finish=sample.finish,
            prompt_ids=sample.prompt_ids.tolist(),
            response_ids=sample.response_ids.tolist(),
            left_out=sample.left_out,
        )
