"""Saving in the background. The ranks' threads agree on the outcome over a group of their own."""

import errno
import json
import math
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from megarl.checkpoint import folder, tensors
from megarl.checkpoint.folder import MODEL, STATE, Files, Team, sync_folder, write_file
from megarl.checkpoint.measure import same_measure
from megarl.checkpoint.models import parts_to_write, stored_form
from megarl.checkpoint.retention import Shelf
from megarl.checkpoint.state import State
from megarl.checkpoint.tensors import Stored, describe
from megarl.checkpoint.writer import Buffers, Writer
from megarl.cluster.world import WATCHED, World
from megarl.errors import InputError, RunError
from megarl.monitor.console import warn
from megarl.training.role import Role

T = TypeVar("T")
_MODEL_FILES = (
    *("config.json", "generation_config.json", "tokenizer*", "chat_template*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)


class Saved(NamedTuple):
    step: int
    path: Path
    bytes: int  # of the tensors of all ranks
    seconds: float  # from `start` until it was in place, or had failed
    error: str | None


class _Save(NamedTuple):
    step: int
    score: float | None
    state: State
    roles: dict[str, tensors.Role]
    began: float

    @property
    def bytes(self) -> int:
        return sum(role.bytes for role in self.roles.values())


class Saver:
    def __init__(
        self, root: Path, model_folder: Path, world: World, keep: int, advance: Callable[[], None]
    ) -> None:
        """All ranks, on the main thread. `advance` is called from any thread as bytes move."""
        # A slow disk is no fault; a stall is for the watch to find.
        group = dist.new_group(backend="gloo", timeout=WATCHED)
        self._root, self._world, self._advance = root, replace(world, host=group), advance
        self._shelf = Shelf(root, keep, Team(world.rank, world.size, self._world.gather, advance))
        self._buffers, self._starting = Buffers(world.device), threading.Lock()
        self._thread: threading.Thread | None = None
        self._writer: Writer | None = None
        self._ended: list[Saved] = []
        # At once, since a folder may move or a cache be cleared in the course of a week.
        self._model_files = _read_model_files(model_folder) if world.rank == 0 else {}
        if world.rank == 0:
            self._shelf.sweep()

    def start(
        self, step: int, roles: Mapping[str, Role], state: dict[str, Any], score: float | None
    ) -> None:
        """All ranks, on any thread. Until `settle`, no master weight or moment may change."""
        with self._starting:
            if self._thread:
                self._thread.join()
            if self._world.device.type == "cuda":
                torch.cuda.set_device(self._world.device)  # a new thread is on the first card
            score = float(score) if score is not None and math.isfinite(score) else None
            stored = {name: stored_form(role) for name, role in roles.items()}
            save = _Save(step, score, state, stored, time.monotonic())
            self._writer = Writer(parts_to_write(roles), self._buffers, self._advance)
            self._thread = threading.Thread(
                target=self._run, args=(save, self._writer), name="checkpoint", daemon=True
            )
            self._thread.start()

    def settle(self) -> None:
        """Returns once the models may change. This rank alone; the save goes on."""
        with self._starting:
            if self._writer:
                self._writer.settle()

    def finish(self) -> None:
        with self._starting:
            thread = self._thread
        if thread:
            thread.join()

    def take(self) -> list[Saved]:
        """The saves that have ended since the last call. Ranks learn of one a moment apart."""
        return [self._ended.pop(0) for _ in range(len(self._ended))]

    def _run(self, save: _Save, writer: Writer) -> None:
        step, shelf, first, error = save.step, self._shelf, self._world.rank == 0, None

        def write() -> tuple[Files, list[tuple[str, Stored]]]:
            try:
                return writer.write(shelf.draft(step), self._world.rank)
            finally:
                writer.release()

        try:
            self._together(save, lambda: first and self._prepare(save))
            own = self._together(save, write)
            written = self._world.exchange([own, *[None] * (self._world.size - 1)])
            earlier = shelf.whole(shelf.place(step))
            if earlier and save.score is None and same_measure(earlier.state, save.state):
                save = save._replace(score=earlier.score)
            self._together(save, lambda: first and self._complete(save, written, not earlier))
            shelf.sound[shelf.place(step)] = True
        except Exception as failure:  # also a lost rank, which the main thread will report
            error = str(failure)
            writer.release()
            if first:
                shutil.rmtree(shelf.draft(step), ignore_errors=True)
        seconds = time.monotonic() - save.began
        try:
            for path in [] if error else shelf.surplus(step):
                if first:
                    shelf.delete(path)
        except (OSError, RuntimeError) as failure:
            warn(f"old checkpoints in {self._root} could not be deleted: {failure}")
        self._ended.append(Saved(step, shelf.place(step), save.bytes, seconds, error))

    def _together(self, save: _Save, action: Callable[[], T]) -> T:
        """If it fails on any rank, it raises on all."""
        problem = None
        try:
            result = action()
        except Exception as error:
            problem = f"rank {self._world.rank} failed: {str(error) or repr(error)}"
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                problem = (
                    f"the disk of {self._root} is full ({error.strerror}), "  # type: ignore[attr-defined]
                    f"and a checkpoint needs {_size_text(save.bytes)} beside the earlier ones"
                )
        if problem := next(filter(None, self._world.gather(problem)), None):
            raise RunError(problem)
        return result

    def _prepare(self, save: _Save) -> bool:
        self._shelf.sweep()
        self._shelf.draft(save.step).mkdir(parents=True)
        sync_folder(self._root.parent)
        # Filling the disk to find that out would make the run's other writes fail.
        if (disk := shutil.disk_usage(self._root)).total and disk.free < save.bytes:
            raise OSError(errno.ENOSPC, f"{_size_text(disk.free)} free")
        return True

    def _complete(self, save: _Save, written: list[Any], damaged: bool) -> bool:
        draft = self._shelf.draft(save.step)
        files = {name: entry for own, _ in written for name, entry in own.items()}
        small = describe(save.roles, (box for _, boxes in written for box in boxes))
        state = json.dumps(save.state, indent=1).encode()
        (draft / MODEL).mkdir()
        for name, content in (small | self._model_files | {STATE: state}).items():
            files[name] = write_file(draft / name, [content])
            self._advance()
        sync_folder(draft / MODEL)
        folder.write_manifest(draft, save.step, save.score, save.roles, files)
        self._shelf.publish(save.step, damaged)
        return True


def _read_model_files(source: Path) -> dict[str, bytes]:
    """The config and the tokenizer of a Hugging Face folder, which an export needs."""
    if not (source / "config.json").is_file():
        raise InputError(f"model.path: {source} has lost its config.json. Put the folder back.")
    paths = [path for pattern in _MODEL_FILES for path in source.glob(pattern) if path.is_file()]
    return {f"{MODEL}/{path.name}": path.read_bytes() for path in paths}


def _size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
