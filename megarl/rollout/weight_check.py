"""Whether an engine holds the weights that it was sent.

The log-prob gap shows this in a synchronous run. With staleness a step may have no fresh token.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor

from megarl.engines.engine import Engine

Bucket = dict[str, Tensor]
_MOST_ELEMENTS = 2**26  # comparing takes a byte for each


class WeightCheck:
    """Compares one matrix of each bucket with the engine's, and other ones at the next version."""

    def __init__(self, engine: Engine, version: int) -> None:
        self._engine = engine
        self._version = version
        self.wrong = ""  # the name of the first that differs

    def watch(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Passes the buckets on. The engine has loaded one when it asks for the next."""
        for bucket in buckets:
            yield bucket
            self._compare(bucket)

    def _compare(self, bucket: Bucket) -> None:
        # A small update leaves a norm's few weights as they were, in bfloat16.
        names = [name for name, t in bucket.items() if t.ndim > 1 and t.numel() <= _MOST_ELEMENTS]
        if names and not self.wrong:
            name = names[self._version % len(names)]
            if not self._engine.holds(name, bucket[name]):
                self.wrong = name


def alarm(version: int, name: str) -> str:
    return (
        f"after step {version}, an engine's {name} differs from the trainer's. The engine does "
        "not have the trainer's weights: run `megarl verify` on this recipe."
    )
