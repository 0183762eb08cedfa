"""Calls into Linux that Python lacks: capabilities, prctl and Landlock."""

import ctypes
import os
import struct

from .syscalls import MACHINE, MACHINES, SETUP, numbers

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}  # how many each Landlock ABI knows; later ones, 16
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    values = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = getattr(_libc, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def syscall(name: str, *arguments: object) -> int:
    return call("syscall", numbers(SETUP)[name], *arguments)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def drop_capabilities() -> None:
    """For good: without new privileges, not even root regains them by exec."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))


def landlock_abi() -> int:
    """0 where there is no Landlock."""
    try:
        return syscall("landlock_create_ruleset", 0, 0, 1) if MACHINE in MACHINES else 0
    except OSError:
        return 0


def landlock_rules(abi: int, readable: list[str], scratch: str) -> int:
    """A descriptor for `landlock_restrict_self`: files, and TCP and signals if the ABI can."""
    everything = (1 << _FILE_RIGHTS.get(abi, 16)) - 1
    tcp, signals_and_sockets = 3 * (abi >= 4), 3 * (abi >= 6)
    handled = struct.pack("QQQ", everything, tcp, signals_and_sockets)
    rules = syscall("landlock_create_ruleset", handled, len(handled), 0)
    rights = {path: _EXECUTE | _READ_FILE | _READ_DIR * os.path.isdir(path) for path in readable}
    rights |= dict.fromkeys(("/dev/null", "/dev/zero", "/dev/urandom"), _READ_FILE | _WRITE_FILE)
    for path, allowed in (rights | {scratch: everything}).items():
        target = os.open(path, os.O_PATH)
        syscall("landlock_add_rule", rules, 1, struct.pack("=Qi", allowed, target), 0)
        os.close(target)
    return rules
