"""The save with which a run stops. The ranks agree on its outcome through the watch's store."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from megarl.cluster.world import World
from megarl.errors import RunError

_POLL_SECONDS = 0.05
_TIDY_SECONDS = 2.0  # for a failed save to remove what it wrote


class Outcome(NamedTuple):
    """What rank 0's `save` returned, or the first error of any rank's."""

    text: str
    failed: bool


def save_together(
    store: dist.Store, world: World, save: Callable[[], str], over: threading.Event
) -> Outcome | None:
    """Returns once `save` has ended on all ranks, or raised on one: the rest may wait for ever.

    There is no outcome if the run is `over` by itself first, or if the store is lost.
    """
    arguments = (store, world.rank, save)
    thread = threading.Thread(target=_save, args=arguments, name="save", daemon=True)
    thread.start()
    with contextlib.suppress(dist.DistError):
        while not over.wait(_POLL_SECONDS):
            if store.add("stop/ended", 0) == world.size:
                return Outcome(store.get("stop/result").decode(), failed=False)
            if store.check(["stop/error"]):
                thread.join(_TIDY_SECONDS)
                return Outcome(store.get("stop/error").decode(), failed=True)
            thread.join(10 * _POLL_SECONDS)
    return None


def wait_for_all(store: dist.Store, world: World) -> None:
    """A barrier before any rank exits, since a launcher then ends the rest."""
    with contextlib.suppress(dist.DistError):
        store.add("stop/left", 1)
        while store.add("stop/left", 0) < world.size:
            time.sleep(_POLL_SECONDS)
    if world.rank == 0:
        time.sleep(2 * _POLL_SECONDS)  # the store goes with it


def _save(store: dist.Store, rank: int, save: Callable[[], str]) -> None:
    with contextlib.suppress(dist.DistError):  # the watch reports a lost store
        try:
            result = save()
        except Exception as error:
            text = str(error) if isinstance(error, RunError) else traceback.format_exc()
            store.compare_set("stop/error", "", _encodable(text))
            return
        if rank == 0:
            store.set("stop/result", _encodable(result))
        store.add("stop/ended", 1)


def _encodable(text: str) -> str:
    """A path that isn't UTF-8 holds surrogates, which the store refuses."""
    return text.encode(errors="backslashreplace").decode()
