"""Finding checkpoint folders, and checking that they are whole. It needs no torch."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from megarl.checkpoint.disk import checksum, io_threads
from megarl.checkpoint.manifest import DamagedError, Files, read_manifest
from megarl.checkpoint.measure import same_measure
from megarl.errors import InputError

T = TypeVar("T")

STATE = "state.json"
INDEX = "tensors.json"
MODEL = "model"  # a folder with the Hugging Face config and tokenizer

# `step_N.earlier` is a checkpoint whose replacement was interrupted. It is as good as any.
_FOLDER_NAME = re.compile(r"step_([0-9]+)(\.earlier[0-9]*)?")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been verified."""

    path: Path
    step: int
    state: dict[str, Any]
    score: float | None
    roles: tuple[str, ...]

    def lies_in(self, root: Path) -> bool:
        return self.path.parent.resolve() == root.resolve()


class StepFolder(NamedTuple):
    """A folder that is named like a checkpoint. It has not been verified."""

    step: int
    path: Path


class Team(NamedTuple):
    """The ranks that share the reading of a checkpoint. All of them make the same calls."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    on_progress: Callable[[], None] = lambda: None

    def from_first(self, look_up: Callable[[], T]) -> T:
        """What rank 0 finds. Nodes may see a shared folder differently for a while."""
        found = look_up() if self.rank == 0 else None
        return self.gather(found)[0]

    def first_problem(self, problem: T | None) -> T | None:
        """The problem of the lowest rank that has one, on every rank."""
        return next(filter(None, self.gather(problem)), None)


ALONE = Team()


def list_steps(root: Path) -> list[StepFolder]:
    """The checkpoint folders in `root`, newest first."""
    if not root.is_dir():
        return []
    folders = []
    for name in sorted(os.listdir(root)):
        match = _FOLDER_NAME.fullmatch(name)
        if match:
            folders.append(StepFolder(int(match[1]), root / name))
    return sorted(folders, key=lambda folder: folder.step, reverse=True)


def newest_whole(root: Path, team: Team = ALONE) -> tuple[Checkpoint | None, list[str]]:
    """The newest undamaged checkpoint in `root`, and a sentence on each newer, damaged one."""
    folders = team.from_first(lambda: list_steps(root))
    return _first_whole([folder.path for folder in folders], team)


def holds_checkpoints(path: Path) -> bool:
    """Whether `path` is something that `choose` takes, and not a Hugging Face folder."""
    if (path / "config.json").exists():
        return False
    return _is_checkpoint(path) or (path / "checkpoints").is_dir() or bool(list_steps(path))


def choose(path: Path, best: bool = False, team: Team = ALONE) -> tuple[Checkpoint, list[str]]:
    """The newest or the best undamaged checkpoint, and a sentence on each one passed over.

    `path` is a run directory, its checkpoints folder, or a single checkpoint.
    """
    paths = team.from_first(lambda: _candidates(path))
    if not paths:
        fact = "holds no checkpoint" if path.is_dir() else "is no folder"
        raise InputError(f"{path} {fact}. Name a run's directory, or one of its checkpoints.")
    if best:
        paths = _best_first(paths)
        if not paths:
            raise InputError(f"No checkpoint in {path} has a validation score. Leave out --best.")
    found, damage = _first_whole(paths, team)
    if not found:
        raise InputError(f"{'; '.join(damage)}. Copy it again, or name another checkpoint.")
    return found, damage


def rank_by_score(newest_first: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that have a score, best first.

    Scores from before a change of validation or of the reward don't count.
    """
    comparable = [
        checkpoint
        for checkpoint in newest_first
        if checkpoint.score is not None and same_measure(checkpoint.state, newest_first[0].state)
    ]
    return sorted(comparable, key=lambda checkpoint: checkpoint.score or 0, reverse=True)


def _candidates(path: Path) -> list[Path]:
    if _is_checkpoint(path):
        return [path]
    folders = list_steps(path / "checkpoints") or list_steps(path)
    return [folder.path for folder in folders]


def _is_checkpoint(path: Path) -> bool:
    return (path / INDEX).exists() or (path / ".metadata").exists()


def _best_first(paths: list[Path]) -> list[Path]:
    """Orders checkpoints by score. Damaged ones lead, to be named: one may have been the best."""
    damaged = []
    readable = []
    for path in paths:
        try:
            readable.append(verify(path, checksums=False))
        except DamagedError:
            damaged.append(path)
    return damaged + [checkpoint.path for checkpoint in rank_by_score(readable)]


def _first_whole(paths: Iterable[Path], team: Team) -> tuple[Checkpoint | None, list[str]]:
    damage: list[str] = []
    for path in paths:
        try:
            return verify(path, team), damage
        except DamagedError as error:
            damage.append(f"{path} is damaged: {error}")
    return None, damage


def verify(path: Path, team: Team = ALONE, checksums: bool = True) -> Checkpoint:
    """Compares a checkpoint's files with its manifest. It raises on all ranks or on none.

    Without `checksums`, it compares only the sizes of the large files.
    """
    problem: Exception | None = None
    try:
        checkpoint = _verify_own_share(path, team, checksums)
    except OSError as error:
        problem = DamagedError.from_os_error(error, path)
    except (DamagedError, InputError) as error:
        problem = error
    problem = team.first_problem(problem)
    if problem:
        raise problem
    return checkpoint


def _verify_own_share(path: Path, team: Team, checksums: bool) -> Checkpoint:
    manifest = read_manifest(path)
    files: Files = manifest["files"]
    largest_first = sorted(files, key=lambda name: files[name]["bytes"], reverse=True)
    own_names = largest_first[team.rank :: team.size]

    def compare_checksum(name: str) -> None:
        if checksum(path / name, team.on_progress) != files[name]["crc32"]:
            raise DamagedError(f"{name} has changed since it was written (wrong checksum)")

    for name in own_names:
        size = (path / name).stat().st_size
        if size != files[name]["bytes"]:
            raise DamagedError(f"{name} has {size} bytes instead of {files[name]['bytes']}")
    compare_checksum(STATE)  # on every rank, because every rank parses it
    state = json.loads((path / STATE).read_bytes())
    if checksums:
        with ThreadPoolExecutor(io_threads()) as pool:
            list(pool.map(compare_checksum, own_names))
    return Checkpoint(path, manifest["step"], state, manifest["score"], tuple(manifest["roles"]))
