"""Putting a new checkpoint in place and deleting old ones. A kill at any point loses nothing."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from megarl.checkpoint.disk import sync_folder
from megarl.checkpoint.folder import Checkpoint, Team, list_steps, rank_by_score, verify
from megarl.checkpoint.manifest import DamagedError
from megarl.errors import InputError


class CheckpointStore:
    """A run's `checkpoints` folder, which keeps the newest few checkpoints and the best one.

    The methods that read, `verified` and `surplus`, are called by all ranks together, and only
    rank 0 gets their answer. Those that change the folder are called by rank 0 alone.
    """

    def __init__(self, root: Path, keep: int, team: Team) -> None:
        self._root = root
        self._keep = max(keep, 1)
        self._team = team
        self._is_whole: dict[Path, bool] = {}  # so that checksums are read only once in a run

    def path(self, step: int) -> Path:
        return self._root / f"step_{step}"

    def draft(self, step: int) -> Path:
        """Where a checkpoint is written, until it is complete."""
        return self._root / f".step_{step}.partial"

    def remove_leftovers(self) -> None:
        """Removes what an interrupted save or deletion has left."""
        for path in (*self._root.glob(".step_*.partial"), *self._root.glob(".step_*.deleted")):
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, step: int, old_is_damaged: bool) -> None:
        """Gives a complete draft its name. An old checkpoint of that step is renamed."""
        path = self.path(step)
        sync_folder(self.draft(step))
        if path.exists():
            label = "damaged" if old_is_damaged else "earlier"
            path.rename(self._unused_path(f"{path.name}.{label}"))
        self.draft(step).rename(path)
        sync_folder(self._root)

    def _unused_path(self, name: str) -> Path:
        path = self._root / name
        numbers = itertools.count(1)
        while path.exists():
            path = self._root / f"{name}{next(numbers)}"
        return path

    def mark_whole(self, step: int) -> None:
        """Records that a checkpoint was just written, so its checksums need no reading."""
        self._is_whole[self.path(step)] = True

    def verified(self, path: Path) -> Checkpoint | None:
        """The checkpoint at `path`, unless it is absent, damaged or a newer megarl's.

        Rank 0 looks alone, since on NFS a name that another node has missed stays missing for up
        to a minute. The other ranks help with the checksums of an earlier run's checkpoint.
        """
        checkpoint = None
        if self._team.rank == 0 and self._is_whole.get(path, True):
            with suppress(DamagedError, InputError):
                checkpoint = verify(path, checksums=False)
        if self._team.from_first(lambda: checkpoint is not None and path not in self._is_whole):
            try:
                verify(path, self._team)
            except DamagedError:
                checkpoint = None
            self._is_whole[path] = checkpoint is not None
        return checkpoint

    def surplus(self, step: int) -> list[Path]:
        """The checkpoints to delete, now that `step` is saved.

        Damaged ones are left alone, and so are later steps, which are another attempt's.
        """
        folders = self._team.from_first(lambda: list_steps(self._root))
        folders = [folder for folder in folders if folder.step <= step]
        has_duplicates = len({folder.step for folder in folders}) < len(folders)
        if len(folders) <= self._keep and not has_duplicates:
            return []

        verified = [self.verified(folder.path) for folder in folders]
        whole = [checkpoint for checkpoint in verified if checkpoint]
        by_step = itertools.groupby(whole, lambda checkpoint: checkpoint.step)
        one_per_step = [next(same_step) for _, same_step in by_step]
        newest = one_per_step[: self._keep]
        best = rank_by_score(one_per_step)[:1]
        kept = {checkpoint.path for checkpoint in newest + best}

        surplus = [checkpoint.path for checkpoint in whole if checkpoint.path not in kept]
        for path in surplus:
            del self._is_whole[path]
        return surplus

    def delete(self, path: Path) -> None:
        """Deletes a checkpoint. It is renamed first, so that half of one is never seen."""
        hidden = path.rename(self._root / f".{path.name}.deleted")
        sync_folder(self._root)
        if hidden.is_symlink():  # what it points to is not this run's
            hidden.unlink()
            return
        for file in hidden.glob("*.distcp"):
            file.unlink()
            self._team.on_progress()
        shutil.rmtree(hidden)
