"""One call of the API: its checked arguments, written to a private folder for a child process."""

import json
import numbers
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from megarl.api import child
from megarl.api.pickling import store_code, store_rows
from megarl.api.process import run_child
from megarl.callbacks import check_callback
from megarl.cluster.signals import STOP_STATUSES, signal_name
from megarl.config.load import load_config
from megarl.errors import InputError, RunError


class Call:
    """Collects a task's arguments, has a child process do it, and brings its outcome back."""

    def __init__(self, task: Literal["train", "evaluate"], nproc: int | None) -> None:
        self.samples: Path | None = None
        self._task = task
        self._nproc = _ranks_to_start(nproc)
        self._settings: dict[str, Any] = {}
        self._callbacks: str | None = None  # a reference to their list
        # Not the run directory, which others may read: a closure can hold a secret.
        self._scratch = tempfile.TemporaryDirectory(prefix="megarl-call-")
        self._folder = Path(self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def configure(
        self,
        recipe: object,
        overrides: Sequence[object],
        reward: object,
        train_data: object,
        val_data: object,
        episodes: Mapping[str, object] | None = None,
    ) -> None:
        """Checks the settings. Each object that is given takes the place of its setting."""
        if isinstance(recipe, os.PathLike):
            recipe = os.fspath(recipe)
        if not isinstance(recipe, str | Mapping):
            raise InputError(
                f"config is {recipe!r:.80}, but must be a YAML file, a bundled recipe or a dict."
            )
        settings = [_checked_override(override) for override in overrides]
        if reward is not None:
            settings.append(f"reward.function={self._store_reward(reward)}")
        if train_data is not None:
            settings.append(f"data.train={store_rows(train_data, self._folder, 'train_data')}")
        if val_data is not None:
            settings.append(f"data.val={store_rows(val_data, self._folder, 'val_data')}")
        for key, value in (episodes or {}).items():
            if value is not None:
                stored = (
                    self._store_tools(value) if key == "tools" else self._store_named(value, key)
                )
                # A setting that takes only text would keep JSON's quotes.
                text = stored if key == "agent" else json.dumps(stored, ensure_ascii=False)
                settings.append(f"rollout.{key}={text}")
        self._settings = load_config(recipe, settings).model_dump(mode="json")

    def add_callbacks(self, callbacks: object) -> None:
        if not isinstance(callbacks, list | tuple):
            raise InputError("callbacks must be a list, as in callbacks=[StopEarly()].")
        for index, callback in enumerate(callbacks):
            check_callback(callback, f"callbacks[{index}]")
        # In one pickle, so that what they share stays shared.
        self._callbacks = store_code(list(callbacks), self._folder, "callbacks")

    def run(self) -> Any:
        """Returns the task's result, or raises its error."""
        request = child.Request(
            task=self._task,
            settings=self._settings,
            nproc=self._nproc,
            callbacks=self._callbacks,
            samples=str(self.samples) if self.samples else None,
            caller=os.getpid(),
        )
        (self._folder / child.REQUEST).write_text(json.dumps(request._asdict()))
        status = run_child(self._folder)
        if status == 0:
            return json.loads((self._folder / child.RESULT).read_text())
        raise self._error(status)

    def _store_reward(self, reward: object) -> str:
        """The value of `reward.function`, as an override spells it."""
        if not isinstance(reward, list) or not reward:
            return self._store_function(reward, "reward")
        terms = []
        for index, item in enumerate(reward):
            is_pair = isinstance(item, tuple) and len(item) == 2
            function, weight = item if is_pair else (item, 1.0)
            if not isinstance(weight, numbers.Real):
                raise InputError(f"reward[{index}] has the weight {weight!r:.80}. Give a number.")
            reference = self._store_function(function, f"reward_{index}")
            name = getattr(function, "__name__", "")
            term = {"function": reference, "weight": float(weight)}
            terms.append(term | {"name": name if name.isidentifier() else None})
        return json.dumps(terms, ensure_ascii=False)

    def _store_tools(self, tools: object) -> list[str]:
        if not isinstance(tools, list | tuple):
            raise InputError("tools must be a list, as in tools=[search].")
        return [self._store_code(tool, f"tool_{index}") for index, tool in enumerate(tools)]

    def _store_named(self, value: object, name: str) -> str | dict[str, str]:
        """An agent or an environment, or a map from names to environments."""
        if not isinstance(value, Mapping):
            return self._store_code(value, name)
        return {
            str(key): self._store_code(each, f"{name}_{index}")
            for index, (key, each) in enumerate(value.items())
        }

    def _store_code(self, code: object, name: str) -> str:
        """A function or a class. A pair such as `("trl", Game)` names an environment's kind."""
        if isinstance(code, str):
            return code
        if isinstance(code, tuple) and len(code) == 2 and code[0] in ("trl", "skyrl"):
            return f"{code[0]}:{self._store_code(code[1], name)}"
        if not callable(code):
            raise InputError(f"{name} is {code!r:.80}, but must be a function or a class.")
        return store_code(code, self._folder, name)

    def _store_function(self, function: object, name: str) -> str:
        if isinstance(function, str):
            return function
        if not callable(function):
            raise InputError(
                f"{name} is {function!r:.80}, but must be a function, builtin:NAME or file.py:name."
            )
        if isinstance(function, type):
            raise InputError(f"{name} is a class. Give an instance: {function.__name__}().")
        return store_code(function, self._folder, name)

    def _error(self, status: int) -> Exception:
        path = self._folder / child.ERROR
        if path.exists():
            failure = child.Failure(**json.loads(path.read_text()))
            kind = InputError if failure.is_bad_input else RunError
            return kind(failure.message)
        if status in STOP_STATUSES:
            name = signal_name(status - 128)
            return RunError(f"The run was stopped by {name}. Its output says how to go on.")
        if status < 0:
            return RunError(f"The run's process died of {signal_name(-status)}.")
        return RunError(f"The run ended with status {status}. Its output says why.")


def _checked_override(override: object) -> str:
    if not isinstance(override, str):
        raise InputError(f'{override!r:.80} is no override. Write "section.key=value".')
    return override


def _ranks_to_start(nproc: object) -> int | None:
    if nproc is None:
        return None
    if not isinstance(nproc, int) or nproc < 1:
        raise InputError(f"nproc is {nproc!r}, but must be a number of ranks, from 1.")
    if "WORLD_SIZE" not in os.environ:
        return nproc
    started = os.environ["WORLD_SIZE"]
    if str(nproc) not in ("1", started, os.environ.get("LOCAL_WORLD_SIZE")):
        raise InputError(f"nproc is {nproc}, but torchrun started {started} ranks. Leave it out.")
    return None
