"""Saving in the background. The ranks' threads agree on the outcome over a group of their own."""

import errno
import json
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from megarl.checkpoint.carried import CARRIED, Carried
from megarl.checkpoint.disk import sync_folder, write_file
from megarl.checkpoint.folder import MODEL, STATE, Team
from megarl.checkpoint.manifest import Files, write_manifest
from megarl.checkpoint.measure import same_measure
from megarl.checkpoint.models import parts_to_write, stored_form
from megarl.checkpoint.retention import CheckpointStore
from megarl.checkpoint.state import State
from megarl.checkpoint.tensors import StoredRole, index_files
from megarl.checkpoint.writer import StagingBuffers, Writer, Written
from megarl.cluster.world import WATCHED, World
from megarl.errors import InputError, RunError
from megarl.models.stored import StoredWeights
from megarl.monitor.console import warn
from megarl.training.role import Role

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "chat_template*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*processor_config.json",
)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Saved(NamedTuple):
    """The outcome of a save."""

    step: int
    path: Path
    bytes: int  # of the tensors of all ranks
    seconds: float  # from `start` until it was in place, or had failed
    error: str | None


class _Save(NamedTuple):
    """A save in progress."""

    step: int
    score: float | None
    state: State
    roles: dict[str, StoredRole]
    start_time: float

    @property
    def bytes(self) -> int:
        return sum(role.bytes for role in self.roles.values())


class Saver:
    """Writes a run's checkpoints on a background thread, one at a time.

    All ranks construct it together, on their main threads. It calls `on_progress` from any thread
    as bytes move.
    """

    def __init__(
        self,
        root: Path,
        model_folder: Path,
        world: World,
        keep: int,
        on_progress: Callable[[], None],
        carried: StoredWeights | None = None,
    ) -> None:
        # A slow disk is no fault; a stall is for the watch to find.
        group = dist.new_group(backend="gloo", timeout=WATCHED)
        self._root = root
        self._world = replace(world, host=group, timeout=WATCHED)
        self._on_progress = on_progress
        self._team = Team(world.rank, world.size, self._world.gather, on_progress)
        self._store = CheckpointStore(root, keep, self._team)
        self._buffers = StagingBuffers(world.device)
        self._start_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._writer: Writer | None = None
        self._outcomes: list[Saved] = []
        self._model_files: dict[str, bytes] = {}
        self._carried = Carried(carried) if carried and world.rank == 0 else None
        if world.rank == 0:
            # Read now, since a folder may move or a cache be cleared in the course of a week.
            self._model_files = _read_model_files(model_folder)
            self._store.remove_leftovers()

    def start(
        self, step: int, roles: Mapping[str, Role], state: State, score: float | None
    ) -> None:
        """Begins a save, once the last one has ended. All ranks call it, on any thread.

        Until `settle` returns, no master weight or moment may change.
        """
        with self._start_lock:
            if self._thread:
                self._thread.join()
            if self._world.device.type == "cuda":
                torch.cuda.set_device(self._world.device)  # a new thread is on the first card
            score = float(score) if score is not None and math.isfinite(score) else None
            stored_roles = {name: stored_form(role) for name, role in roles.items()}
            save = _Save(step, score, state, stored_roles, time.monotonic())
            self._writer = Writer(parts_to_write(roles), self._buffers, self._on_progress)
            self._thread = threading.Thread(
                target=self._run, args=(save, self._writer), name="checkpoint", daemon=True
            )
            self._thread.start()

    def settle(self) -> None:
        """Returns once this rank's models may change. The save goes on."""
        with self._start_lock:
            if self._writer:
                self._writer.settle()

    def finish(self) -> None:
        """Waits for the save in progress to end."""
        with self._start_lock:
            thread = self._thread
        if thread:
            thread.join()

    def take(self) -> list[Saved]:
        """The saves that have ended since the last call. Ranks learn of one a moment apart."""
        count = len(self._outcomes)  # the thread may append another meanwhile
        return [self._outcomes.pop(0) for _ in range(count)]

    def _run(self, save: _Save, writer: Writer) -> None:
        """The background thread."""
        error = None
        try:
            self._write_checkpoint(save, writer)
        except Exception as failure:  # also a lost rank, which the main thread will report
            error = str(failure)
            writer.release()
            if self._world.rank == 0:
                shutil.rmtree(self._store.draft(save.step), ignore_errors=True)
        seconds = time.monotonic() - save.start_time
        if not error:
            self._delete_old_checkpoints(save.step)
        path = self._store.path(save.step)
        self._outcomes.append(Saved(save.step, path, save.bytes, seconds, error))

    def _write_checkpoint(self, save: _Save, writer: Writer) -> None:
        world = self._world
        with self._failing_together(save):
            if world.rank == 0:
                self._make_draft(save)

        with self._failing_together(save):
            try:
                own = writer.write(self._store.draft(save.step), world.rank)
            finally:
                writer.release()
        written = world.gather_to_first(own)

        # A step that is saved again without a score keeps the one that it had.
        old = self._store.verified(self._store.path(save.step))
        if old and save.score is None and same_measure(old.state, save.state):
            save = save._replace(score=old.score)

        with self._failing_together(save):
            if world.rank == 0:
                self._complete_draft(save, written)
                self._store.publish(save.step, old_is_damaged=old is None)
        self._store.mark_whole(save.step)

    @contextmanager
    def _failing_together(self, save: _Save) -> Iterator[None]:
        """Raises on all ranks if the block fails on any."""
        problem = None
        try:
            yield
        except Exception as error:
            problem = self._describe_failure(error, save)
        problem = self._team.first_problem(problem)
        if problem:
            raise RunError(problem)

    def _describe_failure(self, error: Exception, save: _Save) -> str:
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            return (
                f"the disk of {self._root} is full ({error.strerror}), "
                f"and a checkpoint needs {_size_text(save.bytes)} beside the earlier ones"
            )
        return f"rank {self._world.rank} failed: {str(error) or repr(error)}"

    def _make_draft(self, save: _Save) -> None:
        """Makes the empty draft folder, and checks that the checkpoint will fit."""
        self._store.remove_leftovers()
        self._store.draft(save.step).mkdir(parents=True)
        sync_folder(self._root.parent)
        # Filling the disk to find that out would make the run's other writes fail.
        disk = shutil.disk_usage(self._root)
        if disk.total and disk.free < save.bytes:  # some file systems report no size
            raise OSError(errno.ENOSPC, f"{_size_text(disk.free)} free")

    def _complete_draft(self, save: _Save, written: list[Written]) -> None:
        """Adds the index, the state, the model's files and the manifest to the ranks' tensors."""
        draft = self._store.draft(save.step)
        files: Files = {}
        boxes = []
        for rank_written in written:
            files |= rank_written.files
            boxes += rank_written.boxes

        small_files = index_files(save.roles, boxes) | self._model_files
        small_files[STATE] = json.dumps(save.state, indent=1).encode()
        (draft / MODEL).mkdir()
        for name, content in small_files.items():
            files[name] = write_file(draft / name, [content])
            self._on_progress()
        if self._carried:
            blocks = self._carried.blocks(self._on_progress)
            files[f"{MODEL}/{CARRIED}"] = write_file(draft / MODEL / CARRIED, blocks)
        sync_folder(draft / MODEL)
        write_manifest(draft, save.step, save.score, save.roles, files)

    def _delete_old_checkpoints(self, step: int) -> None:
        try:
            surplus = self._store.surplus(step)
            if self._world.rank == 0:
                for path in surplus:
                    self._store.delete(path)
        except (OSError, RuntimeError) as failure:
            warn(f"old checkpoints in {self._root} could not be deleted: {failure}")


def _read_model_files(source: Path) -> dict[str, bytes]:
    """The config and the tokenizer of a Hugging Face folder, which an export needs."""
    if not (source / "config.json").is_file():
        raise InputError(f"model.path: {source} has lost its config.json. Put the folder back.")
    contents = {}
    for pattern in _MODEL_FILES:
        for path in source.glob(pattern):
            if path.is_file():
                contents[f"{MODEL}/{path.name}"] = path.read_bytes()
    return contents


def _size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
