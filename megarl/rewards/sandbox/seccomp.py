"""The system call filter, and the questions that it passes to the warden."""

import ctypes
import errno
import os
import struct

from .kernel import call, syscall
from .syscalls import CHECKED, FREE, IGNORED, MACHINE, MACHINES, numbers

_LOAD, _AND, _EQUAL, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CLONE3 = 435
_NEW_NAMESPACE_OR_PARENT = 0x7E028000
_FCNTLS = (*range(8), 1030)  # not F_SETOWN, which aims SIGIO at any process
_IOCTLS = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, TIOCGWINSZ, FIO*
# Before its ABI 3, Landlock lets O_TRUNC through on a file that is not opened for writing.
_OPEN_MODES = (
    os.O_RDONLY,
    os.O_WRONLY,
    os.O_RDWR,
    os.O_WRONLY | os.O_TRUNC,
    os.O_RDWR | os.O_TRUNC,
)


def _op(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value & 0xFFFFFFFF)


def _when(value: int, body: bytes) -> bytes:
    return _op(_EQUAL, value, 0, len(body) // 8) + body


def _only(argument: int, values: tuple[int, ...], mask: int = -1, then: int = _ALLOW) -> bytes:
    head = _op(_LOAD, 16 + 8 * argument) + _op(_AND, mask)
    cases = b"".join(_when(value, _op(_RETURN, then)) for value in values)
    return head + cases + _op(_RETURN, _FAIL | errno.EPERM)


def install(ask: bool) -> int:
    """Filters this process and its descendants. With `ask`, returns where the questions arrive."""
    start = _ASK if ask else _ALLOW
    signal = _op(_RETURN, _ASK) if ask else _only(0, (0, os.getpid(), -os.getpid()))
    bodies = {
        "open": _only(1, _OPEN_MODES, os.O_ACCMODE | os.O_TRUNC),
        "openat": _only(2, _OPEN_MODES, os.O_ACCMODE | os.O_TRUNC),
        "clone": _only(0, (0,), _NEW_NAMESPACE_OR_PARENT, start),
        "fork": _op(_RETURN, start),
        "vfork": _op(_RETURN, start),
        "kill": signal,
        "tgkill": signal,
        "fcntl": _only(1, _FCNTLS),
        "ioctl": _only(1, _IOCTLS),
        "prlimit64": _only(0, (0,)),
        "socketpair": _only(1, (1,), 0xF),  # streams: a datagram can be sent to any path
    }
    code = _op(_LOAD, 4) + _op(_EQUAL, MACHINES[MACHINE], 1) + _op(_RETURN, _FAIL | errno.ENOSYS)
    code += _op(_LOAD, 0) + _BY_NUMBER
    code += b"".join(_when(number, bodies[name]) for name, number in _CHECKED.items())
    # The C library tries new calls first, and falls back on ENOSYS alone.
    code += _op(_AT_LEAST, _CLONE3, 0, 1) + _op(_RETURN, _FAIL | errno.ENOSYS)
    code += _op(_RETURN, _FAIL | errno.EPERM)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    return syscall("seccomp", 1, 8 * ask, program)  # SET_MODE_FILTER, FLAG_NEW_LISTENER


class Question:
    """A call that waits for the warden: to start a process or thread, or to send a signal."""

    def __init__(self, listener: int) -> None:
        buffer = ctypes.create_string_buffer(80)
        call("ioctl", listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, self.asker, _, number, _, _, self.target = struct.unpack_from("QIIiIQi", buffer)
        self.is_signal = number in (_CHECKED["kill"], _CHECKED["tgkill"])

    def answer(self, error: int = 0) -> None:
        call("ioctl", self._listener, _SEND, struct.pack("QqiI", self._id, 0, -error, not error))


_CHECKED = numbers(CHECKED) if MACHINE in MACHINES else {}
_BY_NUMBER = b"".join(
    _when(number, _op(_RETURN, action))
    for table, action in ((FREE, _ALLOW), (IGNORED, _FAIL | 0))
    if MACHINE in MACHINES
    for number in numbers(table).values()
)
