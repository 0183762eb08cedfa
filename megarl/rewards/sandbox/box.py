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
_SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /usr/share/zoneinfo"
_PREFIX = "megarl-sandbox-"
_START = "import sys; sys.path.append({!r}); from sandbox.warden import main; main()"


@dataclass(frozen=True)
class Isolation:
    kind: str
    abi: int = 0  # Landlock's
    ask: bool = False  # whether the filter can put questions to the warden


class Result(NamedTuple):
    limit: str  # time, memory, processes, scratch, output, or "" if none was broken
    status: int
    stdout: bytes
    stderr: bytes
    report: bytes

    @property
    def ok(self) -> bool:
        return not self.limit and self.status == 0


class Box:
    """Runs programs one after another, each in a new process and an empty folder."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], wait_s: float) -> None:
        self._process, self._errors, self._wait_s = process, errors, wait_s

    def run(self, program: str, form: str = "script", **details: Any) -> Result:
        """`form` names a function of forms.py, which reads the details."""
        self.send(dict(form=form, program=program, tests="", prelude="", stdin=b"") | details)
        assert self._process.stdout
        answer = select.poll()
        answer.register(self._process.stdout)
        stopwatch = Stopwatch()
        while stopwatch.read() < self._wait_s:
            if answer.poll(_POLL_MS):
                break
        if answer.poll(0):
            with contextlib.suppress(EOFError):
                return Result(*marshal.load(self._process.stdout))
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip()
        raise RunError(f"The sandbox failed: {said[-2000:] or 'its warden did not answer'}")

    def send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the missing answer tells
            self._process.stdin.write(marshal.dumps(message))
            self._process.stdin.flush()


@contextlib.contextmanager
def open_box(isolation: Isolation, settings: Sandbox, preload: str = "") -> Iterator[Box]:
    """`preload` is trusted code, run once, whose imports every program then has for free."""
    python, packages, readable = _interpreter()
    home = Path(warden.__file__).parents[1]
    scratch = os.path.join(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))
    command = []
    if isolation.kind == "bubblewrap":
        command = _bubblewrap(readable, home / "sandbox", settings)
        home, scratch = Path("/.megarl"), "/.scratch"
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    environment = {
        "PATH": "/usr/bin:/bin",
        "LD_LIBRARY_PATH": ":".join(p for p in libraries if os.path.realpath(p) in readable),
        "PYTHONPATH": ":".join(packages),
        "USER": "sandbox",
        "PYTHONHASHSEED": "0",
        **dict.fromkeys(("HOME", "TMPDIR"), scratch),
        **dict.fromkeys(("PYTHONUTF8", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "OMP_NUM_THREADS"), "1"),
    }
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            # -S skips .pth files, which would bring in editable checkouts.
            [*command, python, "-SBP", "-c", _START.format(str(home))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            cwd="/",
            start_new_session=True,  # it must outlive a kill of the caller's group, to clean up
        )
        try:
            box = Box(process, errors, settings.timeout_s + _GRACE_S)
            places = {"scratch": scratch, "readable": readable, "preload": preload}
            box.send(settings.model_dump() | vars(isolation) | places)
            yield box
        finally:
            _close(process, scratch if not command else None)


def _close(process: subprocess.Popen[bytes], scratch: str | None) -> None:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    with process.stdout:  # it closes as the warden exits
        ended = select.poll()
        ended.register(process.stdout)
        ended.poll(_GRACE_S * 1000)
    with contextlib.suppress(subprocess.TimeoutExpired):
        if process.wait(5) == 0:
            return
    for pid in usage.pids():  # the warden was killed, or is stuck: do its work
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
            stack.callback(os.close, lock := os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
            stat = os.fstat(lock)
            if stat.st_uid == os.geteuid() and time.time() - stat.st_mtime > _GRACE_S:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@functools.cache
def _interpreter() -> tuple[str, list[str], list[str]]:
    """The real Python behind any venv, the folders of packages, and all that a program may read."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    packages = [os.path.realpath(p) for p in (*user, *site.getsitepackages()) if os.path.isdir(p)]
    own = (
        sysconfig.get_path("stdlib"),
        *(f"{sys.base_prefix}/{d}" for d in ("lib", sys.platlibdir)),
    )
    paths = {*_SYSTEM.split(), "/etc/ld.so.cache", python, *packages, *map(os.path.realpath, own)}
    return python, packages, sorted(filter(os.path.exists, paths))


def _bubblewrap(readable: list[str], source: Path, settings: Sandbox) -> list[str]:
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise RunError("bwrap is not installed")
    command = [bwrap, "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
    for path in readable:
        if not any(str(parent) in readable for parent in Path(path).parents):
            command += ["--ro-bind", path, path]
    command += ["--ro-bind", str(source), "/.megarl/sandbox", "--proc", "/proc", "--dev", "/dev"]
    if _can_size(bwrap):  # with room to be caught over the limit, as in the other kinds
        command += ["--size", str(2 * settings.scratch_mib << 20)]
    command += ["--tmpfs", "/.scratch"]
    return command + [word for path in ("/proc", "/dev", "/") for word in ("--remount-ro", path)]


@functools.cache
def _can_size(bwrap: str) -> bool:
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


@functools.cache
def choose(kind: str) -> tuple[Isolation, tuple[str, ...]]:
    """The strongest isolation of this kind that runs a program, and why stronger ones fail."""
    if kind == "unsafe":
        return Isolation(kind), ()
    failures: list[str] = []
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    for name in ("bubblewrap", "landlock") if kind == "auto" else (kind,):
        abi = kernel.landlock_abi() if name == "landlock" else 0
        # A container's own seccomp listener leaves no room for ours.
        for ask in (True, False) if release >= (5, 5) else (False,):
            if not (failure := _failure(Isolation(name, abi, ask))):
                return Isolation(name, abi, ask), tuple(failures)
        failures.append(f"{name}: {failure}")
    raise InputError(
        f"The code reward has no sandbox here ({'; '.join(failures)}). Install bubblewrap and "
        "allow user namespaces, or use Linux 5.13 or later with Landlock. To run the model's "
        "programs with no isolation, set reward.sandbox.kind=unsafe."
    )


def _failure(isolation: Isolation) -> str:
    if MACHINE not in MACHINES:
        return f"no system call filter for {MACHINE}"
    if isolation.kind == "landlock" and not isolation.abi:
        return "this kernel lacks it, or the container forbids it"
    try:
        return try_out(isolation, Sandbox())
    except (RunError, OSError) as error:
        return str(error).removeprefix("The sandbox failed: ").splitlines()[-1]


def try_out(isolation: Isolation, settings: Sandbox) -> str:
    """Why a right program fails, or nothing."""
    program = "import decimal, threading\nthreading.Thread(target=print, args=[input()]).start()"
    if settings.processes == 1:
        program = "import decimal\nprint(input())"
    with open_box(isolation, settings) as box:
        result = box.run(program, stdin=b"echo")
    if result.ok and result.stdout == b"echo\n":
        return ""
    said = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"over the {result.limit} limit" if result.limit else said or f"status {result.status}"
