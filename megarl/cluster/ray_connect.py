"""Joins a Ray cluster, or starts a private one that contacts nothing outside this machine."""

import importlib.util
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil

from megarl.cluster.signals import JOB_SIGNALS
from megarl.errors import InputError

_ANY_ADDRESS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite the name, 0 means loopback on Linux
QUIET = {
    _ANY_ADDRESS: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # "disabled" is itself reported
}
_CONNECT_SECONDS = 5
_START_ONE = "Start a cluster with `ray start --head`, and give the HOST:PORT that it prints."


@contextmanager
def connect(address: str | None, gpus: Sequence[int] | None = None) -> Iterator[str]:
    """Yields the cluster's HOST:PORT. Call it on the main thread, and import Ray inside it.

    `None` or `local` starts a private Ray, which dies with this process, and which the processes
    started meanwhile can join as `auto`. It sees `gpus`, counted among this process's, or all.
    """
    if not importlib.util.find_spec("ray"):
        raise InputError("this needs Ray, which is missing. Run: pip install 'ray>=2.61,<3'")
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    with ExitStack() as stack:
        if address is None or address == "local":
            secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            stack.enter_context(variables(QUIET | secret))  # other users share the loopback
            joined = stack.enter_context(_private_ray(gpus))
            stack.enter_context(variables({"RAY_ADDRESS": joined}))
        else:
            joined = _join(address)
        import ray

        stack.callback(ray.shutdown)
        yield joined


def attach(gpus: Sequence[int] = ()) -> AbstractContextManager[object]:
    """Connects a rank to the Ray of RAY_ADDRESS or to a private one, unless it has one."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return nullcontext()
    return connect(os.environ.get("RAY_ADDRESS") or None, gpus)


def quiet_home(folder: str | Path) -> dict[str, str]:
    """Makes `folder` a home in which Ray asks no cloud's metadata service. Returns its variable."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(folder)}


@contextmanager
def _private_ray(gpus: Sequence[int] | None) -> Iterator[str]:
    """Starts a Ray on this machine, and a process that ends it when this one is gone."""
    before = set(psutil.Process().children())
    with tempfile.TemporaryDirectory() as home:
        address = _start_private(home, gpus)
        started = set(psutil.Process().children()) - before
        processes = list(started)
        for child in started:
            processes += child.children(recursive=True)
        pids = [str(process.pid) for process in processes]
        command = [sys.executable, "-m", "megarl.cluster.ray_reaper", home, *pids]
        with _signals_blocked():
            reaper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        with reaper:
            yield address


def _start_private(folder: str, gpus: Sequence[int] | None) -> str:
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before QUIET was set
    options = {"include_dashboard": False, **_user_home_options()}
    settings = quiet_home(folder)
    settings["RAY_worker_niceness"] = "0"  # at Ray's 15, any other process would starve actors
    if gpus is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        options["num_gpus"] = len(ids)
    with variables(settings), _signals_blocked():
        return _init("local", options)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Blocks the job's signals. Processes started meanwhile inherit that, and outlive them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _user_home_options() -> dict[str, Any]:
    """Options that give a private Ray's actors the user's home and caches, and not Ray's."""
    if os.environ.get(_ANY_ADDRESS) != "0":
        return {}
    return {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}


def _join(address: str) -> str:
    """Joins a running cluster, and returns its HOST:PORT."""
    from ray._private.services import canonicalize_bootstrap_address
    from ray.exceptions import AuthenticationError

    if "://" in address:
        raise InputError(
            f"{address} is for Ray's client or dashboard. Run megarl on a node of the cluster, "
            "and give `auto` or the head's HOST:PORT."
        )
    try:
        address = canonicalize_bootstrap_address(address)
        host, _, port = address.rpartition(":")
        # Ray itself would retry a wrong address for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None)
        detail = f" ({cause})" if cause else ""
        raise InputError(f"no Ray cluster answers at {address}{detail}. {_START_ONE}") from None
    try:
        return _init(address, _user_home_options())
    except (OSError, RuntimeError, AuthenticationError) as error:
        raise InputError(f"can't join the Ray cluster at {address}: {error}") from None


def _init(address: str, options: dict[str, Any]) -> str:
    import ray

    # Ray's handlers of SIGTERM, one in Python and one in C++, would exit at once, with no save.
    utils = ray._private.utils
    set_sigterm_handler = utils.set_sigterm_handler
    utils.set_sigterm_handler = lambda handler: None
    ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    finally:
        utils.set_sigterm_handler = set_sigterm_handler
    return str(ray.get_runtime_context().gcs_address)


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
