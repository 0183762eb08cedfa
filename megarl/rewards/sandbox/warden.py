"""The trusted process that forks, confines, watches and ends each run of a program.

It reads its settings and then jobs from standard input, and answers each job on standard output.
When its input closes, as it does when the caller is killed, it cleans up and exits.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket
import errno
import fcntl
import marshal
import os
import resource
import select
import site
import sys
import time

from . import forms, kernel, seccomp, usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TICK_S = 0.02
_LONGEST_GAP_S = 1.0  # any longer between two ticks, and the job was suspended
_MIB = 1 << 20
_CONFINED = b"confined"


def main() -> None:
    settings = marshal.load(sys.stdin.buffer)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)  # the caller may ignore some
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the warden was terminated"))
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)  # closes /proc/PID/mem to programs
    site.setquit()
    job = _serve(settings)
    if job:  # in a program's process, which goes on to end as any Python script does
        del sys.modules["sandbox"]
        sys.argv, sys.path = [forms.PROGRAM], [os.getcwd(), *sys.path[:-1]]
        getattr(forms, job["form"])(job)


def _serve(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a job in each forked child, and None in the warden when the caller has gone."""
    warden, scratch, rules = os.getpid(), settings["scratch"], None
    own_folder = settings["kind"] != "bubblewrap"
    if own_folder:
        os.mkdir(scratch, 0o700)
    try:
        os.chdir(scratch)
        if own_folder:  # tells box.sweep that it is in use
            fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH)
        exec(settings["preload"], {})  # here, a failed import is not blamed on the program
        if settings["kind"] == "landlock":
            rules = kernel.landlock_rules(settings["abi"], settings["readable"], scratch)
        child_ended, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            job = marshal.load(sys.stdin.buffer)
            for name, text in ((forms.PROGRAM, job["program"]), (forms.TESTS, job["tests"])):
                if text:
                    with open(name, "w", errors="replace") as file:
                        file.write(text)
            readers, writers = zip(*(os.pipe() for _ in range(3)), strict=True)
            ours, theirs = _socket.socketpair()
            if not (pid := os.fork()):
                _confine(settings, rules, job["stdin"], writers, theirs)
                return job
            try:
                for descriptor in (*writers, theirs.detach()):
                    os.close(descriptor)
                run = _Run(pid, settings, readers, _await_confinement(ours))
                limit = run.watch(child_ended)
            finally:
                status = usage.end_all(pid)
            outputs = run.finish()
            limit = limit or run.lasting_excess()
            usage.empty(scratch)
            with open(1, "wb", closefd=False) as caller:
                marshal.dump((limit, status, *outputs), caller)
        return None
    finally:
        if os.getpid() == warden and own_folder:
            usage.empty(scratch)
            os.rmdir(scratch)


def _confine(
    settings: dict[str, Any],
    rules: int | None,
    stdin: bytes,
    writers: tuple[int, ...],
    warden: _socket.socket,
) -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        os.setpgid(0, 0)
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        if settings["kind"] != "unsafe":
            kernel.drop_capabilities()
        if rules is not None:
            kernel.syscall("landlock_restrict_self", rules, 0)
        source = kernel.call("memfd_create", b"stdin", 0)  # a file, since programs ask its size
        os.pwrite(source, stdin, 0)
        for target, descriptor in enumerate((source, *writers)):
            os.dup2(descriptor, target)
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
        for which, value in (
            (resource.RLIMIT_AS, settings["memory_mib"] * _MIB),
            (resource.RLIMIT_FSIZE, settings["file_mib"] * _MIB),
            (resource.RLIMIT_CORE, 0),
        ):
            _lower(which, value)
        rights = []
        if settings["kind"] != "unsafe" and (listener := seccomp.install(settings["ask"])):
            number_bytes = listener.to_bytes(4, sys.byteorder)
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, number_bytes)]
        warden.sendmsg([_CONFINED], rights)
        warden.close()
        # Only now: it also caps the descriptors that all of a user's processes have in the post.
        _lower(resource.RLIMIT_NOFILE, settings["open_files"])
        os.closerange(forms.REPORT + 1, 256)
    except BaseException as error:
        try:
            warden.send(repr(error).encode())
        finally:
            os._exit(1)


def _lower(which: int, value: int) -> None:
    hard = resource.getrlimit(which)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(which, (value, value))


def _await_confinement(child: _socket.socket) -> int | None:
    """The descriptor on which the child's filter asks its questions, if it does."""
    message, rights, _, _ = child.recvmsg(4096, _socket.CMSG_SPACE(4))
    child.close()
    if message != _CONFINED:
        sys.exit(f"a program could not be confined: {message.decode()}")
    return int.from_bytes(rights[0][2], sys.byteorder) if rights else None


class _Run:
    """One program, as its warden sees it. Its processes are the group that `pid` leads."""

    def __init__(
        self, pid: int, settings: dict[str, Any], readers: tuple[int, ...], listener: int | None
    ) -> None:
        self._pid, self._settings, self._listener = pid, settings, listener
        self._outputs = {reader: bytearray() for reader in readers}
        self._tasks = 1  # never fewer than there are
        self._parents: set[int] = set()  # those that may be amid a fork

    def watch(self, child_ended: int) -> str:
        """Waits for the program's end. Returns the limit that it broke, if any."""
        events = select.poll()
        for descriptor in (0, child_ended, self._listener, *self._outputs):
            if descriptor is not None:
                events.register(descriptor, select.POLLIN)
        seconds_left = self._settings["timeout_s"]
        last_reading = time.monotonic()
        tick, limit = time.monotonic() + _TICK_S, ""
        while not limit and not os.waitid(
            os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            now = time.monotonic()
            seconds_left -= min(now - last_reading, _LONGEST_GAP_S)
            last_reading = now
            if seconds_left < 0:
                return "time"
            for descriptor, event in events.poll(_TICK_S * 1000):
                if descriptor == 0:
                    sys.exit("the caller has gone")
                elif not event & select.POLLIN:
                    events.unregister(descriptor)
                elif descriptor == self._listener:
                    limit = limit or self._answer(descriptor)
                elif descriptor == child_ended:
                    os.read(descriptor, 4096)
                else:
                    self._outputs[descriptor] += os.read(descriptor, _MIB)
                    limit = limit or self._too_much_output()
            if time.monotonic() > tick:
                limit = limit or self._excess()
                tick = time.monotonic() + _TICK_S
        return limit

    def finish(self) -> list[bytes]:
        """Standard output, standard error and the report, once no process is left to write."""
        for reader, output in self._outputs.items():
            os.set_blocking(reader, False)
            with open(reader, "rb") as rest:
                output += rest.read() or b""
        if self._listener is not None:
            os.close(self._listener)
        return [bytes(output) for output in self._outputs.values()]

    def lasting_excess(self) -> str:
        full = usage.holds_more_than(".", self._settings["scratch_mib"] * _MIB)
        return "scratch" if full else self._too_much_output()

    def _too_much_output(self) -> str:
        size = sum(map(len, self._outputs.values()))
        return "output" if size > self._settings["output_mib"] * _MIB else ""

    def _excess(self) -> str:
        alone = self._listener is not None and self._tasks == 1
        tasks, memory = usage.tasks_and_memory([self._pid] if alone else usage.members(self._pid))
        if tasks > self._settings["processes"]:
            return "processes"
        return "memory" if memory > self._settings["memory_mib"] * _MIB else self.lasting_excess()

    def _answer(self, listener: int) -> str:
        """RLIMIT_NPROC never binds root, and counts all of a user's processes: so we count."""
        try:
            question = seccomp.Question(listener)
            if question.is_signal:
                own = question.target in (0, -self._pid)
                group = self._pid if own else usage.group_of(question.target)
                question.answer(0 if group == self._pid else errno.ESRCH)
                return ""
            if self._tasks >= self._settings["processes"]:
                self._parents = set(filter(usage.is_busy, self._parents - {question.asker}))
                alive, _ = usage.tasks_and_memory(usage.members(self._pid))
                self._tasks = alive + len(self._parents)
                if self._tasks >= self._settings["processes"]:
                    return "processes"
            self._tasks += 1
            self._parents.add(question.asker)
            question.answer()
        except (FileNotFoundError, InterruptedError):  # a signal took the question back
            pass
        return ""
