"""Running users' code away from the loop that serves episodes, so that it can't block that loop.

A plain function gets a daemon thread, since a pool would fill up with calls that hang. Coroutines
share a second loop, so that they can share clients and semaphores as they do elsewhere. One that is
known to block gets a loop of its own.
"""

import asyncio
import inspect
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

_BLOCKED_S = 10.0  # a loop that takes no cancellation for this long is given up
_UNWIND_S = 5.0  # for cancelled coroutines to clean up, at the end


class Lane:
    """A thread that makes plain calls in turn, for objects that are tied to their thread."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=self._work, name="megarl-call", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        self._last = Future()
        self._jobs.put((function, self._last))
        return self._last

    def close(self) -> None:
        """Ends the thread after its calls."""
        self._jobs.put(None)

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(_ordinary(error))


class UserCode:
    """Calls users' functions, plain or async."""

    def __init__(self) -> None:
        self._loop: _Loop | None = None

    async def call(
        self, function: Callable[[], Any], lane: Lane | None = None, blocks: bool = False
    ) -> Any:
        """A function's result. If a call before it still hangs in `lane`, it gets a new thread.

        `blocks` says that it blocks its thread even if it is async.
        """
        if inspect.iscoroutinefunction(function):
            result = function()
        elif lane is not None and not lane.busy:
            result = await asyncio.wrap_future(lane.submit(function))
        else:
            lane = Lane()
            future = lane.submit(function)
            lane.close()
            result = await asyncio.wrap_future(future)
        if not inspect.isawaitable(result):
            return result
        return await (_run_alone(result) if blocks else self._live_loop().run(result))

    async def close(self) -> None:
        if self._loop is not None:
            await self._loop.close()
            self._loop = None

    def _live_loop(self) -> "_Loop":
        if self._loop is not None and self._loop.blocked:
            print(
                "An async tool, environment or agent blocks its event loop, which holds up all "
                "async ones. Make it a plain function, or await what it waits for.",
                file=sys.stderr,
            )
            self._loop.stop()
            self._loop = None
        if self._loop is None:
            self._loop = _Loop()
        return self._loop


class _Loop:
    """An event loop in a daemon thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()
        self._unanswered_since: float | None = None
        threading.Thread(target=self._work, name="megarl-async", daemon=True).start()

    @property
    def blocked(self) -> bool:
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > _BLOCKED_S

    async def run(self, awaitable: Awaitable[Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(_guarded(awaitable), self._loop)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if self._unanswered_since is None and not self._loop.is_closed():
                self._unanswered_since = time.monotonic()
                self._loop.call_soon_threadsafe(partial(setattr, self, "_unanswered_since", None))
            raise

    def stop(self, after_s: float = 0.0) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, after_s, self._stopping.set)

    async def close(self) -> None:
        self.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(self._ended), _UNWIND_S)

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
        self._ended.set_result(None)


async def _run_alone(awaitable: Awaitable[Any]) -> Any:
    loop = _Loop()
    unwind_s = 0.0
    try:
        return await loop.run(awaitable)
    except asyncio.CancelledError:
        unwind_s = _UNWIND_S
        raise
    finally:
        loop.stop(unwind_s)


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise _ordinary(error) from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise _ordinary(error) from error


def _ordinary(error: BaseException) -> Exception:
    """An exception that ends one call. `sys.exit` and its like would end the whole loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    ordinary = RuntimeError(f"it raised {error!r}")
    ordinary.__cause__ = error
    return ordinary
