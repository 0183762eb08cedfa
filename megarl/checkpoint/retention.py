"""Putting a new checkpoint in place and deleting old ones. A kill at any point loses nothing."""

import itertools
import shutil
from pathlib import Path

from megarl.checkpoint.folder import (
    Checkpoint,
    DamagedError,
    Team,
    listed,
    ranked,
    sync_folder,
    verify,
)
from megarl.errors import InputError


class Shelf:
    """All ranks call `whole` and `surplus`, which read. Rank 0 alone calls the rest."""

    def __init__(self, root: Path, keep: int, team: Team) -> None:
        self._root, self._keep, self._team = root, max(keep, 1), team
        self.sound: dict[Path, bool] = {}  # by its checksums, which are read once in a run

    def place(self, step: int) -> Path:
        return self._root / f"step_{step}"

    def draft(self, step: int) -> Path:
        return self._root / f".step_{step}.partial"

    def sweep(self) -> None:
        for path in (*self._root.glob(".step_*.partial"), *self._root.glob(".step_*.deleted")):
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, step: int, damaged: bool) -> None:
        """`damaged` says so of what stands in its place, if anything does."""
        path = self.place(step)
        sync_folder(self.draft(step))
        if path.exists():
            label = "damaged" if damaged else "earlier"
            names = (f"{path.name}.{label}{n or ''}" for n in itertools.count())
            path.rename(next(p for name in names if not (p := self._root / name).exists()))
        self.draft(step).rename(path)
        sync_folder(self._root)

    def surplus(self, step: int) -> list[Path]:
        """Later steps than this are another attempt's, and are left alone."""
        found = self._team.gather(listed(self._root) if self._team.rank == 0 else None)[0]
        found = [(n, path) for n, path in found if n <= step]
        if len({n for n, _ in found}) == len(found) <= self._keep:
            return []
        whole = [checkpoint for _, path in found if (checkpoint := self.whole(path))]
        distinct = [next(same) for _, same in itertools.groupby(whole, lambda c: c.step)]
        kept = {c.path for c in (*distinct[: self._keep], *ranked(distinct)[:1])}
        surplus = [c.path for c in whole if c.path not in kept]
        for path in surplus:
            del self.sound[path]
        return surplus

    def delete(self, path: Path) -> None:
        hidden = path.rename(self._root / f".{path.name}.deleted")
        sync_folder(self._root)
        if hidden.is_symlink():  # what it points to is not this run's
            hidden.unlink()
            return
        for file in hidden.glob("*.distcp"):
            file.unlink()
            self._team.advance()
        shutil.rmtree(hidden)

    def whole(self, path: Path) -> Checkpoint | None:
        found = None
        try:
            if self.sound.get(path, True):
                found = verify(path, self._team, checksums=path not in self.sound)
        except (DamagedError, InputError):  # the latter is a newer megarl's
            pass
        self.sound[path] = bool(found)
        return found
