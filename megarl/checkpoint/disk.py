"""Writing files so that they survive a crash, and checksumming them."""

import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, TypedDict

from megarl.cluster.local import own_cores

_FLUSH_BYTES = 2**28
_READ_BYTES = 2**22


class FileRecord(TypedDict):
    """What a manifest records of one file."""

    bytes: int
    crc32: int


def io_threads() -> int:
    """How many files a rank reads or writes at once."""
    return min(max(own_cores() // 2, 2), 8)


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """Writes the blocks as one file, and returns once it is on the disk."""
    size = 0
    flushed_size = 0
    crc = 0
    with path.open("wb") as file:
        for block in blocks:
            crc = zlib.crc32(block, crc)
            size += file.write(block)
            if size - flushed_size >= _FLUSH_BYTES:
                _flush(file)
                flushed_size = size
        _flush(file)
    return {"bytes": size, "crc32": crc}


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    # Cached pages count against a job's memory, and would push out what it does reread.
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(path: Path) -> None:
    """Returns once the folder's list of names is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path, on_progress: Callable[[], None]) -> int:
    """The CRC-32 of a file."""
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
            on_progress()
    return crc
