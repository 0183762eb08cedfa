"""The routes of each request, from the passes of an engine with a paged KV cache.

A request that finds its prefix in the cache never runs those tokens. So routes are also kept by
KV slot, where they are written together with the keys and values, and last as long as those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megarl.data.sample import Routes


class Passes(NamedTuple):
    """Forward passes over one batch. With more than one, each has one token of each request."""

    request_ids: Sequence[str]
    starts: Sequence[int]  # for each request, the position of its first token here
    bounds: Sequence[int]  # of the requests, among the tokens of a pass
    routes: Routes  # [passes, tokens, expert layers, k]
    slots: NDArray[np.int64]  # [passes, tokens]
    blocks: Mapping[str, Sequence[int]]  # the KV blocks of the requests that start or resume


@dataclass
class _Known:
    """A request's routes for the positions from `taken` to `end`."""

    parts: list[Routes] = field(default_factory=list)
    taken: int = 0
    end: int = 0

    def append(self, routes: Routes) -> None:
        self.parts.append(routes)
        self.end += len(routes)


class RouteLog:
    """Keeps a position's first routes: a pre-empted request sampled its tokens with those."""

    def __init__(
        self, blocks: int, block_size: int, shape: tuple[int, int], dtype: DTypeLike
    ) -> None:
        """`shape` is that of one token's routes."""
        self._block_size = block_size
        self._by_slot = np.zeros((blocks * block_size, *shape), dtype)
        self._known: dict[str, _Known] = {}

    def add(self, passes: Passes) -> None:
        """Call it before the scheduler can give these passes' blocks to other requests."""
        # First, because a request can find blocks that another fills in the same pass.
        self._by_slot[passes.slots] = passes.routes
        for row, request_id in enumerate(passes.request_ids):
            known = self._known.setdefault(request_id, _Known())
            start = passes.starts[row]
            if known.end < start:
                known.append(self._cached(passes.blocks[request_id], known.end, start))
            computed = passes.routes[:, passes.bounds[row] : passes.bounds[row + 1]]
            computed = computed.reshape(-1, *self._by_slot.shape[1:])
            known.append(computed[known.end - start :].copy())  # a view would keep all of `passes`

    def take(self, request_id: str, end: int) -> Routes:
        """The routes before position `end` that no earlier call returned."""
        known = self._known[request_id]
        routes = np.concatenate(known.parts)
        count = end - known.taken
        known.parts = [routes[count:].copy()]
        known.taken = end
        return routes[:count]

    def forget(self, request_id: str) -> None:
        self._known.pop(request_id, None)

    def _cached(self, blocks: Sequence[int], start: int, end: int) -> Routes:
        index, offset = np.divmod(np.arange(start, end), self._block_size)
        return self._by_slot[np.array(blocks)[index] * self._block_size + offset]
