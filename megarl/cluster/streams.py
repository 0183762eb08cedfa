"""Standard output and error in a process that must outlive whoever reads them."""

import contextlib
import io
import os
import sys


def outlive_readers() -> None:
    """From now on, output that can't be written is dropped.

    That covers a closed pipe, a lost terminal and a full disk.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, f"__{name}__")
        if stream is not None:
            _drop_failed_writes(getattr(stream.buffer, "raw", stream.buffer))
        elif getattr(sys, name) is None:  # closed from the start: no other file may get its number
            null = open(os.devnull, "w")  # noqa: SIM115
            os.set_inheritable(null.fileno(), True)
            setattr(sys, name, null)


def _drop_failed_writes(file: io.FileIO) -> None:
    """In place and below the buffers, since libraries keep the streams that they found."""

    def write(data: bytes) -> int:
        with contextlib.suppress(OSError):
            return os.write(file.fileno(), data)
        return len(data)

    vars(file)["write"] = write
