"""Checkpoint folders: their manifest, and which of them are whole. No torch."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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


def choose(path: Path, best: bool = False) -> tuple[Checkpoint, list[str]]:
    """From a run directory, its checkpoints folder or one checkpoint, as `newest_whole` does."""
    paths = [p for _, p in listed(path / "checkpoints") or listed(path)]
    if _is_checkpoint(path):
        paths = [path]
    if not paths:
        fact = "holds no checkpoint" if path.is_dir() else "is no folder"
        raise InputError(f"{path} {fact}. Name a run's directory, or one of its checkpoints.")
    if best:
        scores = {p: _score(p) for p in paths}
        paths = sorted((p for p in paths if scores[p] is not None), key=lambda p: -(scores[p] or 0))
        if not paths:
            raise InputError(f"No checkpoint in {path} has a validation score. Leave out --best.")
    found, damage = _first_whole(paths, ALONE)
    if not found:
        raise InputError(f"{'; '.join(damage)}. Copy it again, or name another checkpoint.")
    return found, damage


def _is_checkpoint(path: Path) -> bool:
    return (path / INDEX).exists() or (path / ".metadata").exists()


def _score(path: Path) -> float | None:
    try:
        return _read_manifest(path)["score"]
    except DamagedError:
        return float("inf")  # it may have been the best, so it is to be named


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
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, crc = manifest["format"], manifest.pop("crc32", None)
        if version > FORMAT:
            raise InputError(
                f"{path} has checkpoint format {version}, and this megarl reads format {FORMAT}. "
                "Upgrade megarl."
            )
    except OSError as error:
        raise _unreadable(error, path) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None
    if crc != _seal(manifest):
        raise DamagedError(f"{MANIFEST} has changed since it was written (wrong checksum)")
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
