"""Calls into Linux that Python lacks: capabilities, prctl and Landlock."""

import ctypes
import os
import struct

from .syscalls import MACHINE, MACHINES, SETUP, numbers

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_NO_CAPABILITIES = bytes(24)  # two empty words each of effective, permitted and inheritable

# From <linux/landlock.h>.
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_READ_DIR = 8
_BIND_AND_CONNECT_TCP = 3  # from ABI 4
_ABSTRACT_SOCKETS_AND_SIGNALS = 3  # from ABI 6
_FILE_RIGHT_COUNTS = {1: 13, 2: 14, 3: 15, 4: 15}  # that each ABI knows
_LATER_FILE_RIGHT_COUNT = 16

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*values)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")
    return result


def syscall(name: str, *arguments: object) -> int:
    """Makes one of the system calls in `SETUP`."""
    return call("syscall", numbers(SETUP)[name], *arguments)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def drop_capabilities() -> None:
    """Drops all capabilities for good: without new privileges, not even root regains them."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    call("capset", header, _NO_CAPABILITIES)


def landlock_abi() -> int:
    """The version of this kernel's Landlock, or 0 where there is none."""
    if MACHINE not in MACHINES:
        return 0
    try:
        return syscall("landlock_create_ruleset", 0, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


def landlock_rules(abi: int, readable: list[str], scratch: str) -> int:
    """A ruleset for `landlock_restrict_self`, which allows these paths and nothing else.

    It forbids TCP and signals to outsiders too, if the ABI can.
    """
    all_file_rights = (1 << _FILE_RIGHT_COUNTS.get(abi, _LATER_FILE_RIGHT_COUNT)) - 1
    network = _BIND_AND_CONNECT_TCP if abi >= 4 else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= 6 else 0
    handled = struct.pack("QQQ", all_file_rights, network, scopes)
    ruleset = syscall("landlock_create_ruleset", handled, len(handled), 0)

    rights = {}
    for path in readable:
        rights[path] = _EXECUTE | _READ_FILE
        if os.path.isdir(path):
            rights[path] |= _READ_DIR
    for path in ("/dev/null", "/dev/zero", "/dev/urandom"):
        rights[path] = _READ_FILE | _WRITE_FILE
    rights[scratch] = all_file_rights

    for path, allowed in rights.items():
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, descriptor)
        syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    return ruleset
