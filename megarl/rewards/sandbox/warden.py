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
_CALLER = 0  # the descriptor on which jobs arrive
_DESCRIPTOR_BYTES = 4
_CONFINED = b"confined"


def main() -> None:
    """Serves jobs. In each forked child it runs the job, and ends as any Python script does."""
    settings = marshal.load(sys.stdin.buffer)
    _reset_signals()
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)  # closes /proc/PID/mem to programs
    site.setquit()
    job = _serve(settings)
    if job:
        del sys.modules["sandbox"]
        sys.argv = [forms.PROGRAM]
        sys.path = [os.getcwd(), *sys.path[:-1]]  # the last is the folder of this package
        getattr(forms, job["form"])(job)


def _reset_signals() -> None:
    """Undoes whatever the caller has ignored or blocked."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the warden was terminated"))


def _serve(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a job in each forked child, and None in the warden when the caller has gone."""
    warden_pid = os.getpid()
    scratch = settings["scratch"]
    owns_scratch = settings["kind"] != "bubblewrap"
    if owns_scratch:
        os.mkdir(scratch, 0o700)
    try:
        os.chdir(scratch)
        if owns_scratch:  # tells box.sweep that it is in use
            fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH)
        exec(settings["preload"], {})  # here, a failed import is not blamed on the program
        ruleset = None
        if settings["kind"] == "landlock":
            ruleset = kernel.landlock_rules(settings["abi"], settings["readable"], scratch)
        child_ended = _child_ended_pipe()

        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            job = marshal.load(sys.stdin.buffer)
            _write_sources(job)
            pipes = [os.pipe() for _ in ("stdout", "stderr", "report")]
            readers, writers = zip(*pipes, strict=True)
            to_child, to_warden = _socket.socketpair()
            pid = os.fork()
            if pid == 0:
                _confine(settings, ruleset, job["stdin"], writers, to_warden)
                return job
            try:
                for descriptor in (*writers, to_warden.detach()):
                    os.close(descriptor)
                run = _Run(pid, settings, readers, _await_confinement(to_child))
                limit = run.watch(child_ended)
            finally:
                status = usage.end_all(pid)
            outputs = run.finish()
            limit = limit or run.check_scratch_and_output()
            usage.empty(scratch)
            with open(1, "wb", closefd=False) as caller:
                marshal.dump((limit, status, *outputs), caller)
        return None
    finally:
        if os.getpid() == warden_pid and owns_scratch:
            usage.empty(scratch)
            os.rmdir(scratch)


def _child_ended_pipe() -> int:
    """A descriptor that becomes readable when a child ends."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def _write_sources(job: dict[str, Any]) -> None:
    for name, text in ((forms.PROGRAM, job["program"]), (forms.TESTS, job["tests"])):
        if text:
            with open(name, "w", errors="replace") as file:
                file.write(text)


def _confine(
    settings: dict[str, Any],
    ruleset: int | None,
    stdin: bytes,
    writers: tuple[int, ...],
    warden: _socket.socket,
) -> None:
    """Confines this forked child, and tells the warden so. If that fails, the child exits."""
    is_isolated = settings["kind"] != "unsafe"
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        os.setpgid(0, 0)
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        if is_isolated:
            kernel.drop_capabilities()
        if ruleset is not None:
            kernel.syscall("landlock_restrict_self", ruleset, 0)
        _redirect_streams(stdin, writers)
        _set_limit(resource.RLIMIT_AS, settings["memory_mib"] * _MIB)
        _set_limit(resource.RLIMIT_FSIZE, settings["file_mib"] * _MIB)
        _set_limit(resource.RLIMIT_CORE, 0)
        listener = seccomp.install(settings["ask"]) if is_isolated else 0
        _report_confinement(warden, listener)
        # Only now: it also caps the descriptors that all of a user's processes have in transit.
        _set_limit(resource.RLIMIT_NOFILE, settings["open_files"])
        os.closerange(forms.REPORT + 1, 256)
    except BaseException as error:
        try:
            warden.send(repr(error).encode())
        finally:
            os._exit(1)


def _redirect_streams(stdin: bytes, writers: tuple[int, ...]) -> None:
    """Makes descriptor 0 the program's input, and 1 to 3 the pipes to the warden."""
    source = kernel.call("memfd_create", b"stdin", 0)  # a file, since programs ask its size
    os.pwrite(source, stdin, 0)
    for target, descriptor in enumerate((source, *writers)):
        os.dup2(descriptor, target)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115


def _set_limit(kind: int, value: int) -> None:
    """Lowers a resource limit for good."""
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, value))


def _report_confinement(warden: _socket.socket, listener: int) -> None:
    """Tells the warden that this child is confined, and hands it the filter's listener, if any."""
    rights = []
    if listener:
        descriptor = listener.to_bytes(_DESCRIPTOR_BYTES, sys.byteorder)
        rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor))
    warden.sendmsg([_CONFINED], rights)
    warden.close()


def _await_confinement(child: _socket.socket) -> int | None:
    """Waits for a child's report. Returns the descriptor of its filter's questions, if any."""
    message, rights, _, _ = child.recvmsg(4096, _socket.CMSG_SPACE(_DESCRIPTOR_BYTES))
    child.close()
    if message != _CONFINED:
        sys.exit(f"a program could not be confined: {message.decode()}")
    if not rights:
        return None
    _, _, descriptor = rights[0]
    return int.from_bytes(descriptor, sys.byteorder)


class _Run:
    """One program, as its warden sees it. Its processes are the group that `pid` leads.

    Each check returns the name of the limit that the program has broken, or "".
    """

    def __init__(
        self, pid: int, settings: dict[str, Any], readers: tuple[int, ...], listener: int | None
    ) -> None:
        self._pid = pid
        self._settings = settings
        self._listener = listener
        self._outputs = {reader: bytearray() for reader in readers}
        self._tasks = 1  # processes and threads: never fewer than there are
        self._forking: set[int] = set()  # the tasks that may be amid a fork

    def watch(self, child_ended: int) -> str:
        """Waits until the program ends, or breaks a limit."""
        events = select.poll()
        for descriptor in (_CALLER, child_ended, self._listener, *self._outputs):
            if descriptor is not None:
                events.register(descriptor, select.POLLIN)
        seconds_left = self._settings["timeout_s"]
        last_reading = time.monotonic()
        next_check = last_reading + _TICK_S
        limit = ""
        while not limit and self._is_running():
            now = time.monotonic()
            seconds_left -= min(now - last_reading, _LONGEST_GAP_S)
            last_reading = now
            if seconds_left < 0:
                return "time"
            for descriptor, event in events.poll(_TICK_S * 1000):
                if descriptor == _CALLER:
                    sys.exit("the caller has gone")
                elif not event & select.POLLIN:
                    events.unregister(descriptor)
                elif descriptor == self._listener:
                    limit = limit or self._answer_question(descriptor)
                elif descriptor == child_ended:
                    os.read(descriptor, 4096)
                else:
                    self._outputs[descriptor] += os.read(descriptor, _MIB)
                    limit = limit or self._check_output()
            if time.monotonic() > next_check:
                limit = limit or self._check_usage()
                next_check = time.monotonic() + _TICK_S
        return limit

    def _is_running(self) -> bool:
        """Whether the leader lives. It isn't reaped here, so its group's number stays ours."""
        return not os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def finish(self) -> list[bytes]:
        """Standard output, standard error and the report, once no process is left to write."""
        for reader, output in self._outputs.items():
            os.set_blocking(reader, False)
            with open(reader, "rb") as rest:
                output += rest.read() or b""
        if self._listener is not None:
            os.close(self._listener)
        return [bytes(output) for output in self._outputs.values()]

    def check_scratch_and_output(self) -> str:
        """Checks the limits on what outlasts the program."""
        if usage.holds_more_than(".", self._settings["scratch_mib"] * _MIB):
            return "scratch"
        return self._check_output()

    def _check_output(self) -> str:
        size = sum(map(len, self._outputs.values()))
        return "output" if size > self._settings["output_mib"] * _MIB else ""

    def _check_usage(self) -> str:
        is_alone = self._listener is not None and self._tasks == 1  # it has never asked to fork
        processes = [self._pid] if is_alone else usage.members(self._pid)
        tasks, memory = usage.tasks_and_memory(processes)
        if tasks > self._settings["processes"]:
            return "processes"
        if memory > self._settings["memory_mib"] * _MIB:
            return "memory"
        return self.check_scratch_and_output()

    def _answer_question(self, listener: int) -> str:
        try:
            question = seccomp.Question(listener)
            if question.is_signal:
                question.answer(0 if self._is_own(question.target) else errno.ESRCH)
            elif self._admit_task(question.asker):
                question.answer()
            else:
                return "processes"
        except (FileNotFoundError, InterruptedError):  # a signal took the question back
            pass
        return ""

    def _is_own(self, target: int) -> bool:
        """Whether the target of a signal is the program's group, or one of its processes."""
        return target in (0, -self._pid) or usage.group_of(target) == self._pid

    def _admit_task(self, parent: int) -> bool:
        """Counts a new process or thread, if there is room for it.

        RLIMIT_NPROC won't do: it never binds root, and counts all of a user's processes.
        """
        if self._tasks >= self._settings["processes"]:  # some may have ended, so count anew
            self._forking = set(filter(usage.is_busy, self._forking - {parent}))
            alive, _ = usage.tasks_and_memory(usage.members(self._pid))
            self._tasks = alive + len(self._forking)
            if self._tasks >= self._settings["processes"]:
                return False
        self._tasks += 1
        self._forking.add(parent)
        return True
