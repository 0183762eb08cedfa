"""The caller's side: choosing the isolation, starting a warden, and handing it programs."""

import contextlib
import fcntl
import functools
import marshal
import os
import re
import secrets
import select
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from megarl.config.sandbox import Sandbox
from megarl.errors import InputError, RunError
from megarl.rewards.sandbox import kernel, usage, warden
from megarl.rewards.sandbox.syscalls import MACHINE, MACHINES
from megarl.rewards.waiting import Stopwatch

_GRACE_S = 60  # beyond a program's own time, for a warden on a busy machine
_POLL_MS = 250
_ERROR_CHARACTERS = 2000  # of the end of a failed warden's output
_LISTENER_KERNEL = (5, 5)  # the first Linux on which a filter's question can let a call go on
_SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /usr/share/zoneinfo"
_PREFIX = "megarl-sandbox-"
_START = "import sys; sys.path.append({!r}); from sandbox.warden import main; main()"
# Paths inside bubblewrap.
_MOUNTED_SOURCE = "/.megarl"
_MOUNTED_SCRATCH = "/.scratch"


@dataclass(frozen=True)
class Isolation:
    """How programs are confined: by bubblewrap, by Landlock, or not at all (`unsafe`)."""

    kind: str
    abi: int = 0  # Landlock's
    ask: bool = False  # whether the filter can put questions to the warden


class Result(NamedTuple):
    """How one run of a program ended."""

    limit: str  # time, memory, processes, scratch, output, or "" if none was broken
    status: int
    stdout: bytes
    stderr: bytes
    report: bytes  # what it wrote to `forms.REPORT`

    @property
    def ok(self) -> bool:
        return not self.limit and self.status == 0


class _Interpreter(NamedTuple):
    """The Python that runs programs."""

    executable: str  # the real one, behind any venv
    packages: list[str]  # folders
    readable: list[str]  # every path that a program may read


class Box:
    """Runs programs one after another, each in a new process and an empty folder."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], wait_s: float) -> None:
        self._process = process
        self._errors = errors
        self._wait_s = wait_s

    def run(self, program: str, form: str = "script", **details: Any) -> Result:
        """Runs a program. `form` names a function of forms.py, which reads the details."""
        job = {"form": form, "program": program, "tests": "", "prelude": "", "stdin": b""}
        self.send(job | details)
        assert self._process.stdout
        if self._wait_for_answer(self._process.stdout):
            with contextlib.suppress(EOFError):
                return Result(*marshal.load(self._process.stdout))
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace").strip()
        cause = errors[-_ERROR_CHARACTERS:] or "its warden did not answer"
        raise RunError(f"The sandbox failed: {cause}")

    def _wait_for_answer(self, stream: IO[bytes]) -> bool:
        poller = select.poll()
        poller.register(stream)
        stopwatch = Stopwatch()
        while stopwatch.read() < self._wait_s:
            if poller.poll(_POLL_MS):
                return True
        return bool(poller.poll(0))

    def send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the missing answer tells
            self._process.stdin.write(marshal.dumps(message))
            self._process.stdin.flush()


@contextlib.contextmanager
def open_box(isolation: Isolation, settings: Sandbox, preload: str = "") -> Iterator[Box]:
    """Starts a warden, and ends it after the block.

    `preload` is trusted code, run once, whose imports every program then has for free.
    """
    python = _interpreter()
    package = Path(warden.__file__).parent
    in_bubblewrap = isolation.kind == "bubblewrap"
    if in_bubblewrap:
        wrapper = _bubblewrap_command(python.readable, package, settings)
        import_path = _MOUNTED_SOURCE
        scratch = _MOUNTED_SCRATCH
    else:
        wrapper = []
        import_path = str(package.parent)
        scratch = os.path.join(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))

    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            # -S skips .pth files, which would bring in editable checkouts.
            [*wrapper, python.executable, "-SBP", "-c", _START.format(import_path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=_environment(python, scratch),
            cwd="/",
            start_new_session=True,  # it must outlive a kill of the caller's group, to clean up
        )
        try:
            box = Box(process, errors, settings.timeout_s + _GRACE_S)
            setup = {"scratch": scratch, "readable": python.readable, "preload": preload}
            box.send(settings.model_dump() | vars(isolation) | setup)
            yield box
        finally:
            _close(process, None if in_bubblewrap else scratch)


def _environment(python: _Interpreter, scratch: str) -> dict[str, str]:
    """All the environment variables that a program sees."""
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    readable_libraries = [path for path in libraries if os.path.realpath(path) in python.readable]
    return {
        "PATH": "/usr/bin:/bin",
        "LD_LIBRARY_PATH": ":".join(readable_libraries),
        "PYTHONPATH": ":".join(python.packages),
        "USER": "sandbox",
        "PYTHONHASHSEED": "0",
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONUTF8": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
    }


def _close(process: subprocess.Popen[bytes], scratch: str | None) -> None:
    """Has a warden clean up and exit. If it was killed or is stuck, this does its work."""
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    with process.stdout:  # it closes as the warden exits
        poller = select.poll()
        poller.register(process.stdout)
        poller.poll(_GRACE_S * 1000)
    with contextlib.suppress(subprocess.TimeoutExpired):
        if process.wait(timeout=5) == 0:
            return

    for pid in usage.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == process.pid:
                usage.kill(-os.getpgid(pid))
    process.wait()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


def sweep() -> None:
    """Removes the scratch folders of wardens that were killed together with their callers."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            stat = os.fstat(lock)
            if stat.st_uid == os.geteuid() and time.time() - stat.st_mtime > _GRACE_S:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails if a warden has it
                shutil.rmtree(folder)


@functools.cache
def _interpreter() -> _Interpreter:
    executable = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    site_folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        site_folders = [site.getusersitepackages(), *site_folders]
    packages = [os.path.realpath(folder) for folder in site_folders if os.path.isdir(folder)]
    libraries = (
        sysconfig.get_path("stdlib"),
        f"{sys.base_prefix}/lib",
        f"{sys.base_prefix}/{sys.platlibdir}",
    )
    paths = {*_SYSTEM.split(), "/etc/ld.so.cache", executable, *packages}
    paths.update(map(os.path.realpath, libraries))
    return _Interpreter(executable, packages, sorted(filter(os.path.exists, paths)))


def _bubblewrap_command(readable: list[str], package: Path, settings: Sandbox) -> list[str]:
    """The words that go before the warden's command."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise RunError("bwrap is not installed")
    command = [bwrap, "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
    for path in readable:
        is_inside_another = any(str(parent) in readable for parent in Path(path).parents)
        if not is_inside_another:
            command += ["--ro-bind", path, path]
    command += ["--ro-bind", str(package), f"{_MOUNTED_SOURCE}/sandbox"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    if _has_size_option(bwrap):  # with room to be caught over the limit, as in the other kinds
        command += ["--size", str(2 * settings.scratch_mib * 2**20)]
    command += ["--tmpfs", _MOUNTED_SCRATCH]
    for path in ("/proc", "/dev", "/"):
        command += ["--remount-ro", path]
    return command


@functools.cache
def _has_size_option(bwrap: str) -> bool:
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


@functools.cache
def choose(kind: str) -> tuple[Isolation, tuple[str, ...]]:
    """The strongest isolation of this kind that runs a program, and why stronger ones fail."""
    if kind == "unsafe":
        return Isolation(kind), ()
    names = ("bubblewrap", "landlock") if kind == "auto" else (kind,)
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    # Even on a new kernel, a container's own seccomp listener leaves no room for ours.
    ask_options = (True, False) if release >= _LISTENER_KERNEL else (False,)
    failures: list[str] = []
    for name in names:
        abi = kernel.landlock_abi() if name == "landlock" else 0
        for ask in ask_options:
            isolation = Isolation(name, abi, ask)
            failure = _failure(isolation)
            if not failure:
                return isolation, tuple(failures)
        failures.append(f"{name}: {failure}")
    raise InputError(
        f"The code reward has no sandbox here ({'; '.join(failures)}). Install bubblewrap and "
        "allow user namespaces, or use Linux 5.13 or later with Landlock. To run the model's "
        "programs with no isolation, set reward.sandbox.kind=unsafe."
    )


def _failure(isolation: Isolation) -> str:
    """Why an isolation doesn't work here, or nothing if it does."""
    if MACHINE not in MACHINES:
        return f"no system call filter for {MACHINE}"
    if isolation.kind == "landlock" and not isolation.abi:
        return "this kernel lacks it, or the container forbids it"
    try:
        return try_out(isolation, Sandbox())
    except (RunError, OSError) as error:
        return str(error).removeprefix("The sandbox failed: ").splitlines()[-1]


def try_out(isolation: Isolation, settings: Sandbox) -> str:
    """Runs a trivial program. Returns why it failed, or nothing."""
    program = "import decimal, threading\nthreading.Thread(target=print, args=[input()]).start()"
    if settings.processes == 1:
        program = "import decimal\nprint(input())"
    with open_box(isolation, settings) as box:
        result = box.run(program, stdin=b"echo")
    if result.ok and result.stdout == b"echo\n":
        return ""
    if result.limit:
        return f"over the {result.limit} limit"
    last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line or f"status {result.status}"
