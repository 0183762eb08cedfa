"""How a background thread speaks and ends the process, wherever the main thread is stuck."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn

from megarl.cluster.status import report_exit

_PATIENCE = 2.0  # seconds
_SHOW_CURSOR = "\x1b[?25h"
# What a run that stops must finish after its save. Whatever ends the job, such as a container's
# runtime, may kill all that is left as soon as the ranks have gone.
cleanups: set[Callable[[], None]] = set()


def clean_up() -> None:
    for cleanup in list(cleanups):
        cleanup()


def attempt(action: Callable[[], object], *errors: type[Exception]) -> None:
    """Runs an action that may block for ever, and waits a moment for it. It may raise `errors`."""

    def run() -> None:
        with contextlib.suppress(*errors):
            action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_PATIENCE)


def tell(text: str) -> None:
    """Writes a line to standard error, past Python's buffers, whose locks another thread may hold.

    A reader that is gone, or has stopped reading, holds nothing up.
    """
    if text:
        line = f"{text.rstrip()}\n".encode(errors="backslashreplace")
        attempt(lambda: os.write(2, line), OSError)


def show_cursor() -> None:
    """A progress bar hides it, and is given no time to put it back."""
    if os.isatty(1):
        tell(_SHOW_CURSOR)


def leave(status: int, text: str = "") -> NoReturn:
    """Ends the process. Reward workers end as their connections close."""
    tell(text)
    show_cursor()
    report_exit(status)
    os._exit(status)
