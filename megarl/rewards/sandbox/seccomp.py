"""The system call filter, and the questions that it passes to the warden."""

import ctypes
import errno
import os
import struct

from .kernel import call, syscall
from .syscalls import CHECKED, FREE, IGNORED, MACHINE, MACHINES, numbers

# Classic BPF instructions.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_INSTRUCTION_BYTES = 8

# From <linux/seccomp.h>: a filter's verdicts, the offsets of what it can load, and flags.
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000  # the call waits for the warden's answer
_FAIL = 0x00050000  # with the errno in its low bits
_NUMBER_OFFSET = 0
_ARCH_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_ARGUMENT_BYTES = 8
_SET_MODE_FILTER = 1
_FLAG_NEW_LISTENER = 8
_FLAG_CONTINUE = 1
_RECEIVE_QUESTION = 0xC0502100
_SEND_ANSWER = 0xC0182101
_QUESTION_BYTES = 80

_CLONE3 = 435
_NEW_NAMESPACE_OR_PARENT = 0x7E028000  # flags of clone
_SOCK_STREAM = 1
_SOCKET_TYPE_MASK = 0xF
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


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value & 0xFFFFFFFF)


def _load(offset: int) -> bytes:
    return _instruction(_LOAD, offset)


def _return(verdict: int) -> bytes:
    return _instruction(_RETURN, verdict)


def _when(value: int, body: bytes) -> bytes:
    """Code that runs `body` if what was loaded equals `value`."""
    return _instruction(_JUMP_IF_EQUAL, value, skip_if_false=len(body) // _INSTRUCTION_BYTES) + body


def _only(argument: int, values: tuple[int, ...], mask: int = -1, verdict: int = _ALLOW) -> bytes:
    """Code that gives `verdict` if the masked argument is one of `values`, and else refuses."""
    code = _load(_ARGUMENTS_OFFSET + _ARGUMENT_BYTES * argument)
    code += _instruction(_AND, mask)
    for value in values:
        code += _when(value, _return(verdict))
    return code + _return(_FAIL | errno.EPERM)


def _unconditional_rules() -> bytes:
    """Code for the calls whose number alone decides."""
    allowed = [_when(number, _return(_ALLOW)) for number in numbers(FREE).values()]
    # To fail with an errno of 0 is to succeed without doing anything.
    ignored = [_when(number, _return(_FAIL)) for number in numbers(IGNORED).values()]
    return b"".join(allowed + ignored)


# Made once, in the warden, and not in each program's process.
_CHECKED = numbers(CHECKED) if MACHINE in MACHINES else {}
_UNCONDITIONAL_RULES = _unconditional_rules() if MACHINE in MACHINES else b""


def _checked_rules(ask: bool) -> bytes:
    """Code for the calls whose arguments decide."""
    if ask:
        new_task = _ASK
        signal_rule = _return(_ASK)
    else:
        new_task = _ALLOW
        signal_rule = _only(0, (0, os.getpid(), -os.getpid()))
    rules = {
        "open": _only(1, _OPEN_MODES, mask=os.O_ACCMODE | os.O_TRUNC),
        "openat": _only(2, _OPEN_MODES, mask=os.O_ACCMODE | os.O_TRUNC),
        "clone": _only(0, (0,), mask=_NEW_NAMESPACE_OR_PARENT, verdict=new_task),
        "fork": _return(new_task),
        "vfork": _return(new_task),
        "kill": signal_rule,
        "tgkill": signal_rule,
        "fcntl": _only(1, _FCNTLS),
        "ioctl": _only(1, _IOCTLS),
        "prlimit64": _only(0, (0,)),  # of the caller itself
        # Streams alone: a datagram can be sent to any path.
        "socketpair": _only(1, (_SOCK_STREAM,), mask=_SOCKET_TYPE_MASK),
    }
    return b"".join(_when(number, rules[name]) for name, number in _CHECKED.items())


def _filter_code(ask: bool) -> bytes:
    # Another architecture's calls have other numbers.
    code = _load(_ARCH_OFFSET)
    code += _instruction(_JUMP_IF_EQUAL, MACHINES[MACHINE], skip_if_true=1)
    code += _return(_FAIL | errno.ENOSYS)

    code += _load(_NUMBER_OFFSET)
    code += _UNCONDITIONAL_RULES
    code += _checked_rules(ask)

    # The C library tries new calls first, and falls back on ENOSYS alone.
    code += _instruction(_JUMP_IF_AT_LEAST, _CLONE3, skip_if_false=1)
    code += _return(_FAIL | errno.ENOSYS)
    return code + _return(_FAIL | errno.EPERM)


def install(ask: bool) -> int:
    """Filters this process and its descendants.

    With `ask`, it returns the descriptor on which the questions arrive, and otherwise 0.
    """
    code = _filter_code(ask)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // _INSTRUCTION_BYTES, ctypes.addressof(buffer))
    flags = _FLAG_NEW_LISTENER if ask else 0
    return syscall("seccomp", _SET_MODE_FILTER, flags, program)


class Question:
    """A call that waits for the warden: to start a process or thread, or to send a signal."""

    def __init__(self, listener: int) -> None:
        buffer = ctypes.create_string_buffer(_QUESTION_BYTES)
        call("ioctl", listener, _RECEIVE_QUESTION, buffer)
        identifier, task, _, number, _, _, first_argument = struct.unpack_from("QIIiIQi", buffer)
        self._listener = listener
        self._id = identifier
        self.asker = task
        self.is_signal = number in (_CHECKED["kill"], _CHECKED["tgkill"])
        self.target = first_argument  # of a signal

    def answer(self, error: int = 0) -> None:
        """Lets the call go on, or fails it with this errno."""
        flags = 0 if error else _FLAG_CONTINUE
        call("ioctl", self._listener, _SEND_ANSWER, struct.pack("QqiI", self._id, 0, -error, flags))
