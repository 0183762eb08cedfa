"""Checkpoint folders: their manifest, and which of them are whole. No torch."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megarl.checkpoint.measure import same_measure
from megarl.cluster.local import own_cores
from megarl.errors import InputError

FORMAT = 1
MANIFEST, STATE, INDEX, MODEL = "manifest.json", "state.json", "tensors.json", "model"
_FLUSH_BYTES = 2**28
Files = dict[str, dict[str, int]]  # the bytes and crc32 of each


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]
    score: float | None
    roles: tuple[str, ...]

    def lies_in(self, root: Path) -> bool:
        return self.path.parent.resolve() == root.resolve()


class Team(NamedTuple):
    """The ranks that share the reading. All of them make the same calls."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    advance: Callable[[], None] = lambda: None


ALONE = Team()


def io_threads() -> int:
    return min(max(own_cores() // 2, 2), 8)


def listed(root: Path) -> list[tuple[int, Path]]:
    """Newest first. `step_N.earlier` is one whose replacement was interrupted, and as good."""
    names = sorted(os.listdir(root)) if root.is_dir() else []
    found = [m for name in names if (m := re.fullmatch(r"step_([0-9]+)(\.earlier[0-9]*)?", name))]
    return sorted(((int(m[1]), root / m[0]) for m in found), key=lambda pair: -pair[0])


def newest_whole(root: Path, team: Team = ALONE) -> tuple[Checkpoint | None, list[str]]:
    """Also a sentence on each damaged one that it passed over. Every rank gets the same."""
    paths = team.gather([path for _, path in listed(root)] if team.rank == 0 else None)[0]
    return _first_whole(paths, team)


def holds_checkpoints(path: Path) -> bool:
    """Whether `choose` is meant, as opposed to a Hugging Face folder."""
    if (path / "config.json").exists():
        return False
    return _is_checkpoint(path) or (path / "checkpoints").is_dir() or bool(listed(path))


def choose(path: Path, best: bool = False, team: Team = ALONE) -> tuple[Checkpoint, list[str]]:
    """From a run directory, its checkpoints folder or one checkpoint, as `newest_whole` does."""
    paths = team.gather(_candidates(path) if team.rank == 0 else None)[0]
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


def ranked(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those with a score, best first, of checkpoints that come newest first.

    Scores from before a change of validation or of the reward don't count.
    """
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score is not None]
    alike = [other for other in scored if same_measure(other.state, checkpoints[0].state)]
    return sorted(alike, key=lambda checkpoint: -(checkpoint.score or 0))


def _candidates(path: Path) -> list[Path]:
    if _is_checkpoint(path):
        return [path]
    return [found for _, found in listed(path / "checkpoints") or listed(path)]


def _is_checkpoint(path: Path) -> bool:
    return (path / INDEX).exists() or (path / ".metadata").exists()


def _best_first(paths: list[Path]) -> list[Path]:
    """Damaged ones lead, so that they are named: one of them may have been the best."""
    damaged = []
    readable = []
    for path in paths:
        try:
            readable.append(verify(path, checksums=False))
        except DamagedError:
            damaged.append(path)
    return damaged + [checkpoint.path for checkpoint in ranked(readable)]


def _first_whole(paths: Iterable[Path], team: Team) -> tuple[Checkpoint | None, list[str]]:
    damage: list[str] = []
    for path in paths:
        try:
            return verify(path, team), damage
        except DamagedError as error:
            damage.append(f"{path} is damaged: {error}")
    return None, damage


def verify(path: Path, team: Team = ALONE, checksums: bool = True) -> Checkpoint:
    """Raises on all ranks or on none. Without `checksums`, it compares sizes alone."""

    def check(name: str) -> None:
        if _checksum(path / name, team.advance) != files[name]["crc32"]:
            raise DamagedError(f"{name} has changed since it was written (wrong checksum)")

    problem: Exception | None = None
    try:
        manifest = _read_manifest(path)
        files = manifest["files"]
        own = sorted(files, key=lambda name: -files[name]["bytes"])[team.rank :: team.size]
        for name in own:
            if (found := (path / name).stat().st_size) != files[name]["bytes"]:
                raise DamagedError(f"{name} has {found} bytes instead of {files[name]['bytes']}")
        check(STATE)  # every rank parses it
        state = json.loads((path / STATE).read_bytes())
        with ThreadPoolExecutor(io_threads()) as pool:
            list(pool.map(check, own * checksums))
    except OSError as error:
        problem = _unreadable(error, path)
    except (DamagedError, InputError) as error:
        problem = error
    if problem := next(filter(None, team.gather(problem)), None):
        raise problem
    return Checkpoint(path, manifest["step"], state, manifest["score"], tuple(manifest["roles"]))


def _unreadable(error: OSError, path: Path) -> DamagedError:
    name = os.path.relpath(error.filename, path) if error.filename else "a file"
    if isinstance(error, FileNotFoundError):
        return DamagedError(f"{name} is missing")
    return DamagedError(f"{name} can't be read ({error.strerror})")


def _checksum(path: Path, advance: Callable[[], None]) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
            advance()
    return crc


def _read_manifest(path: Path) -> dict[str, Any]:
    """Every format seals its manifest alike, so that damage is never taken for a newer format."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
    except OSError as error:
        raise _unreadable(error, path) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None
    if manifest.pop("crc32", None) != _seal(manifest):
        raise DamagedError(f"{MANIFEST} has changed since it was written (wrong checksum)")
    if is_newer:
        raise InputError(
            f"{path} has checkpoint format {manifest['format']}, and this megarl reads format "
            f"{FORMAT}. Upgrade megarl."
        )
    return manifest


def _seal(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def write_manifest(
    path: Path, step: int, score: float | None, roles: Iterable[str], files: Files
) -> None:
    manifest = {"format": FORMAT, "step": step, "score": score, "roles": [*roles], "files": files}
    write_file(
        path / MANIFEST, [json.dumps(manifest | {"crc32": _seal(manifest)}, indent=1).encode()]
    )


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, int]:
    """Returns once it is on the disk, with its entry for the manifest."""
    size = flushed = crc = 0
    with path.open("wb") as file:

        def flush() -> None:
            file.flush()
            os.fsync(file.fileno())
            # Cached pages count against a job's memory, and would push out what it does reread.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        for block in blocks:
            crc = zlib.crc32(block, crc)
            size += file.write(block)
            if size - flushed >= _FLUSH_BYTES:
                flush()
                flushed = size
        flush()
    return {"bytes": size, "crc32": crc}


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
