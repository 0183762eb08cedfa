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
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from megarl.config import user_code
from megarl.errors import InputError
from megarl.monitor.console import warn

_BLOCKED_S = 5.0  # a loop that takes no cancellation for this long gets no more calls
_POLL_S = 0.02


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
        self._unfinished: set[Future[Any]] = set()  # a cancelled call may still be running

    async def call(
        self, function: Callable[[], Any], lane: Lane | None = None, blocks: bool = False
    ) -> Any:
        """A function's result. If a call before it still hangs in `lane`, it gets a new thread.

        `blocks` says that it blocks its thread even if it is async.
        """
        if inspect.iscoroutinefunction(function):
            result = function()
        else:
            result = await self._in_thread(function, lane)
        if inspect.isawaitable(result):
            return await self._in_loop(result, blocks)
        return result

    async def close(self, seconds: float) -> None:
        """Gives the calls that still run so long to end, and so to clean up."""
        deadline = time.monotonic() + seconds
        while self._unfinished and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    async def _in_thread(self, function: Callable[[], Any], lane: Lane | None) -> Any:
        if lane is not None and not lane.busy:
            return await self._result(lane.submit(function))
        lane = Lane()
        future = lane.submit(function)
        lane.close()
        return await self._result(future)

    async def _in_loop(self, awaitable: Awaitable[Any], alone: bool) -> Any:
        loop = _Loop() if alone else await self._shared_loop()
        future = loop.submit(awaitable)
        try:
            return await self._result(future)
        except asyncio.CancelledError:
            loop.cancel(future)
            raise
        finally:
            if alone:
                loop.close()

    async def _result(self, future: Future[Any]) -> Any:
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        with suppress(Exception):  # asyncio's copy of a TimeoutError has no traceback
            await asyncio.wrap_future(future)
        return future.result()

    async def _shared_loop(self) -> "_Loop":
        """A loop that answers. A call must not queue behind one that hangs: it may be a `close`."""
        while self._loop is not None and (since := self._loop.unanswered_since) is not None:
            if time.monotonic() - since < _BLOCKED_S:
                await asyncio.sleep(_POLL_S)
                continue
            warn(
                "An async tool, environment or agent blocks its event loop, which holds up all "
                "async ones. Make it a plain function, or await what it waits for."
            )
            self._loop.close()
            self._loop = None
        if self._loop is None:
            self._loop = _Loop()
        return self._loop


class _Loop:
    """An event loop in a daemon thread. Its public methods are for another thread."""

    def __init__(self) -> None:
        self.unanswered_since: float | None = None  # of a cancellation that it has yet to take
        self._loop = asyncio.new_event_loop()
        # For `asyncio.to_thread`, whose own pool has 32 threads at most.
        self._loop.set_default_executor(ThreadPoolExecutor(sys.maxsize))
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self._closing = asyncio.Event()
        threading.Thread(target=self._work, name="megarl-async", daemon=True).start()

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """The future is done only when the awaitable is, even after `cancel`."""
        future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._loop.call_soon_threadsafe(self._start, awaitable, future)
        return future

    def cancel(self, future: Future[Any]) -> None:
        if self.unanswered_since is None:
            self.unanswered_since = time.monotonic()
        with suppress(RuntimeError):  # it has closed, so the call has ended
            self._loop.call_soon_threadsafe(self._cancel, future)

    def close(self) -> None:
        """Ends the thread after its calls."""
        self._loop.call_soon_threadsafe(self._closing.set)

    def _start(self, awaitable: Awaitable[Any], future: Future[Any]) -> None:
        def finish(task: asyncio.Task[Any]) -> None:
            del self._tasks[future]
            try:
                future.set_result(task.result())
            except BaseException as error:
                future.set_exception(_ordinary(error))

        self._tasks[future] = asyncio.create_task(_guarded(awaitable))
        self._tasks[future].add_done_callback(finish)

    def _cancel(self, future: Future[Any]) -> None:
        self.unanswered_since = None
        if future in self._tasks:
            self._loop.call_soon(self._tasks[future].cancel)  # after it has begun

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def describe_error(error: BaseException) -> str:
    """An error's traceback from the users' code on. Of bad input that megarl found, the message."""
    report = traceback.TracebackException.from_exception(error)
    calls = [place for place, frame in enumerate(report.stack, 1) if frame.filename == __file__]
    if calls:
        del report.stack[: calls[-1]]
    elif isinstance(error, InputError):
        return str(error)
    return user_code.readable("".join(report.format()))


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise _ordinary(error) from error


def _ordinary(error: BaseException) -> Exception:
    """An exception that ends one call. `sys.exit` and its like would end the whole loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
        return error
    ordinary = RuntimeError(f"it raised {error!r}")
    ordinary.__cause__ = error
    return ordinary
