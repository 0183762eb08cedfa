"""Checks that an engine holds the weights that it was sent.

The log-prob gap shows this in a synchronous run. With staleness a step may have no fresh token.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor

from megarl.cluster.world import World
from megarl.engines.engine import Engine

Bucket = dict[str, Tensor]
_MAX_ELEMENTS = 2**26  # comparing takes a byte for each


class WeightCheck:
    """Compares one matrix of each bucket with the engine's. Each version picks other matrices."""

    def __init__(self, engine: Engine, version: int) -> None:
        self._engine = engine
        self._version = version
        self._mismatch = ""  # the name of the first that differs

    def watch(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Passes the buckets on. The engine has loaded one when it asks for the next."""
        for bucket in buckets:
            yield bucket
            self._compare(bucket)

    def warning(self, world: World) -> str:
        """The warning to show if any rank found a mismatch, or else "". All ranks call it."""
        name = max(world.gather(self._mismatch))
        if not name:
            return ""
        return (
            f"after step {self._version}, an engine's {name} differs from the trainer's. The "
            "engine does not have the trainer's weights: run `megarl verify` on this recipe."
        )

    def _compare(self, bucket: Bucket) -> None:
        # Only matrices: in bfloat16, a small update leaves a norm's few weights as they were.
        names = [
            name
            for name, tensor in bucket.items()
            if tensor.ndim > 1 and tensor.numel() <= _MAX_ELEMENTS
        ]
        if self._mismatch or not names:
            return
        name = names[self._version % len(names)]
        if not self._engine.holds(name, bucket[name]):
            self._mismatch = name
