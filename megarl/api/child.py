"""The process that does a call's task: `python -m megarl.api FOLDER [KEY=VALUE...]`.

As on the command line, it is the only rank, or starts the others by this same command.
"""

import contextlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from megarl import commands
from megarl.cluster.streams import outlive_readers
from megarl.config import objects
from megarl.config.load import validate
from megarl.errors import InputError, RunError
from megarl.rewards.sandbox import kernel

# The files of a call's folder, beside its objects.
REQUEST = "request.json"
RESULT = "result.json"
ERROR = "error.json"


class Request(NamedTuple):
    """What the caller asks for."""

    task: str
    settings: dict[str, Any]
    nproc: int | None
    callbacks: str | None
    samples: str | None
    caller: int  # its process id


class Failure(NamedTuple):
    """The first error of any rank."""

    is_bad_input: bool
    message: str


def main() -> None:
    folder = Path(sys.argv[1])
    request = Request(**json.loads((folder / REQUEST).read_text()))
    is_callers_child = not (commands.starts_ranks(request.nproc) and "WORLD_SIZE" in os.environ)
    if is_callers_child:
        _stop_with_caller(request.caller)
    else:
        request = request._replace(nproc=None)
    commands.set_up_process()
    outlive_readers()
    try:
        result = _do_task(request, folder, overrides=sys.argv[2:])
    except KeyboardInterrupt:  # while it starts, with nothing to save
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        failure = _describe(error)
        _write_once(folder / ERROR, failure._asdict())
        sys.exit(2 if failure.is_bad_input else 1)
    _write_once(folder / RESULT, result)


def _stop_with_caller(caller: int) -> None:
    """If the caller dies, the run saves and ends."""
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != caller:
        sys.exit(128 + signal.SIGTERM)


def _do_task(request: Request, folder: Path, overrides: list[str]) -> Any:
    config = validate(request.settings, overrides)
    command = ["-P", "-m", "megarl.api", str(folder)]
    if request.task == "evaluate":
        samples = Path(request.samples) if request.samples else None
        return commands.evaluate(config, request.nproc, command, samples)
    callbacks = objects.load(request.callbacks) if request.callbacks else []
    return str(commands.train(config, request.nproc, command, callbacks))


def _describe(error: Exception) -> Failure:
    if isinstance(error, InputError | RunError):
        return Failure(isinstance(error, InputError), str(error))
    return Failure(False, "A rank failed.\n" + "".join(traceback.format_exception(error)))


def _write_once(path: Path, value: Any) -> None:
    """The first rank to come here writes the file."""
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        json.dump(value, file, default=float)
