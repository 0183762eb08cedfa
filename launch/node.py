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
STOPPED = {128 + number for number in STOP_SIGNALS}


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed log must not change the exit status
        os.write(2, f"launch: {message}\n".encode(errors="backslashreplace"))


def fail(message: str, status: int = 2) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)


def address(head: str, interface: str) -> None:
    """Prints this node's address and interface: the one named, or the one that reaches `head`."""
    try:
        import psutil
    except ImportError:
        fail(f"megarl is not installed for {sys.executable}. Activate its venv, or set PYTHON.")

    own = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    if interface:
        found = next((ip for ip, name in own.items() if name == interface), None)
        if not found:
            names = ", ".join(sorted(set(own.values())))
            fail(f"INTERFACE={interface} has no IPv4 address on this node. These have: {names}.")
    else:
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((head, 9))  # picks a route, and sends nothing
                found, peer = probe.getsockname()[0], probe.getpeername()[0]
        except (OSError, UnicodeError) as error:
            fail(f"there is no route to MASTER_ADDR={head} ({error}). Give the head's address.")
        if ipaddress.ip_address(peer).is_loopback and head not in (peer, "localhost"):
            fail(f"{head} is {peer} here, which no other node can reach. Set INTERFACE.")
    print(found, own[found])


def torchrun(*arguments: str) -> None:
    """torchrun, with no limit on the time that ranks take to save, and with their exit status."""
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
        # Once one rank has exited, torchrun sends SIGTERM to the rest.
        own = set(codes.values()) - {-signal.SIGTERM}
        sys.exit(2 if 2 in own else max(own) if own and own <= STOPPED else 1)
    except Exception as error:
        fail(f"torchrun: {type(error).__name__}: {error}".splitlines()[0], 1)


def ray_ranks(head: str, nodes: str, seconds: str) -> None:
    """Waits until Ray has `nodes` nodes. Prints the ranks: `nodes`, or `auto` with GPUs."""
    import ray

    deadline = time.monotonic() + int(seconds)
    ray.init(address=head, logging_level="error", log_to_driver=False)
    while len(up := [node for node in ray.nodes() if node["Alive"]]) < int(nodes):
        if time.monotonic() > deadline:
            fail(f"{len(up)} of {nodes} nodes joined Ray at {head} within {seconds} s.", 1)
        time.sleep(0.5)
    print("auto" if any(node["Resources"].get("GPU") for node in up) else nodes)


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    finally:
        # torch's logs may be left in its buffer, and a failed flush would exit with 120.
        sys.stderr = None
