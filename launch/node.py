"""The parts of the launchers that need Python: `node.py address|torchrun|ray_ranks ...`."""

import contextlib
import ipaddress
import os
import signal
import socket
import sys
import time
from typing import NoReturn

# As in megarl: every signal that would end a process, but those that report its crash.
NAMES = "TERM USR1 INT HUP QUIT USR2 XCPU ALRM VTALRM PROF IO PWR STKFLT"
STOP_SIGNALS = [signal.Signals[f"SIG{name}"].value for name in NAMES.split()]
STOP_SIGNALS += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
STOP_STATUSES = {128 + number for number in STOP_SIGNALS}
BAD_INPUT = 2  # an exit status


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed log must not change the exit status
        os.write(2, f"launch: {message}\n".encode(errors="backslashreplace"))


def fail(message: str, status: int = BAD_INPUT) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)


def address(head: str, interface: str) -> None:
    """Prints this node's address and interface: the one named, or the one that reaches `head`."""
    try:
        import psutil
    except ImportError:
        fail(f"megarl is not installed for {sys.executable}. Activate its venv, or set PYTHON.")

    interface_of = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                interface_of[entry.address] = name
    ip = address_of(interface, interface_of) if interface else address_towards(head)
    print(ip, interface_of[ip])


def address_of(interface: str, interface_of: dict[str, str]) -> str:
    """The first address of an interface."""
    for ip, name in interface_of.items():
        if name == interface:
            return ip
    names = ", ".join(sorted(set(interface_of.values())))
    fail(f"INTERFACE={interface} has no IPv4 address on this node. These have: {names}.")


def address_towards(head: str) -> str:
    """The address from which this node reaches `head`."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((head, 9))  # picks a route, and sends nothing
            own_ip = probe.getsockname()[0]
            head_ip = probe.getpeername()[0]
    except (OSError, UnicodeError) as error:
        fail(f"there is no route to MASTER_ADDR={head} ({error}). Give the head's address.")
    if ipaddress.ip_address(head_ip).is_loopback and head not in (head_ip, "localhost"):
        fail(f"{head} is {head_ip} here, which no other node can reach. Set INTERFACE.")
    return own_ip


def torchrun(*arguments: str) -> None:
    """Runs torchrun with no limit on the time that ranks take to save, and exits as they do.

    The arguments before `--` are torchrun's, and those after it megarl's.
    """
    # torchrun kills its ranks 30 s after a signal, and torch 2.11 has no option for that. So it is
    # kept from hearing one. SIG_IGN would pass to the ranks; a handler does not.
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in STOP_SIGNALS:
        if not (number == signal.SIGHUP and under_nohup):
            signal.signal(number, lambda *_: None)

    import torch
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    split = arguments.index("--")
    # It must have some signal to handle, and nobody sends this one.
    options = parse_args(["--signals-to-handle=SIGSYS", *arguments[:split], "-m", "megarl"])
    # torchrun reads each argument as a string.Template, which turns $$ into $.
    options.training_script_args = [word.replace("$", "$$") for word in arguments[split + 1 :]]
    if options.nproc_per_node == "auto":  # torchrun's would be one for each CPU core
        options.nproc_per_node = str(max(torch.cuda.device_count(), 1))
    try:
        run(options)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        for rank, code in sorted(codes.items()):
            ending = f"died of signal {-code}" if code < 0 else f"exited with status {code}"
            say(f"rank {rank} {ending}")
        sys.exit(job_status(set(codes.values())))
    except Exception as error:
        fail(f"torchrun: {type(error).__name__}: {error}".splitlines()[0], 1)


def job_status(rank_statuses: set[int]) -> int:
    """The exit status of a job whose ranks failed with these."""
    # Once one rank has exited, torchrun sends SIGTERM to the rest.
    statuses = rank_statuses - {-signal.SIGTERM}
    if BAD_INPUT in statuses:
        return BAD_INPUT
    if statuses and statuses <= STOP_STATUSES:
        return max(statuses)
    return 1


def ray_ranks(head: str, nodes: str, seconds: str) -> None:
    """Waits until Ray has `nodes` nodes. Prints the ranks: `nodes`, or `auto` with GPUs."""
    import ray

    deadline = time.monotonic() + int(seconds)
    ray.init(address=head, logging_level="error", log_to_driver=False)
    while True:
        alive = [node for node in ray.nodes() if node["Alive"]]
        if len(alive) >= int(nodes):
            break
        if time.monotonic() > deadline:
            fail(f"{len(alive)} of {nodes} nodes joined Ray at {head} within {seconds} s.", 1)
        time.sleep(0.5)
    has_gpus = any(node["Resources"].get("GPU") for node in alive)
    print("auto" if has_gpus else nodes)


if __name__ == "__main__":
    commands = {"address": address, "torchrun": torchrun, "ray_ranks": ray_ranks}
    try:
        commands[sys.argv[1]](*sys.argv[2:])
    finally:
        # torch's logs may be left in its buffer, and a failed flush would exit with 120.
        sys.stderr = None
