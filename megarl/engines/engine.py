"""What an engine does. The ranks of one replica must make the same calls in the same order."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megarl.data.sample import Finish, Ids, Key


@dataclass(frozen=True)
class Sampling:
    """All that shapes the distribution. Nothing comes from the model's generation config."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    key: Key
    ids: Ids  # the prompt, and any response so far
    sampling: Sampling
    seed: int  # with a token's position, it decides that token's draw


@dataclass(frozen=True)
class Output:
    key: Key
    ids: Sequence[int]  # the new tokens, with the stop id
    logprobs: Sequence[float]  # after temperature, top-k and top-p
    finish: Finish | None  # None: aborted or flushed


class Engine(Protocol):
    tokens_per_step: int

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Output]:
        """Advances each request by up to `tokens_per_step`, and returns those that finished."""

    def abort(self, keys: Collection[Key]) -> list[Output]:
        """Withdraws requests, and returns what they have generated. One may just have finished."""

    def flush(self) -> list[Output]:
        """Hands over all tokens so far. The requests stay, with their KV cache."""

    def idle(self) -> bool:
        """Whether it has no request left."""

    def sleep(self) -> None:
        """Frees the device's memory, weights included. No request may be unfinished."""

    def unmapped(self) -> int:
        """How many of the freed bytes torch still counts as allocated."""

    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        """Replaces every weight, asleep or awake, and forgets what the old ones computed.

        Only requests that were flushed just before keep their KV cache.
        """

    def wake(self) -> None:
        """Makes a sleeping engine ready for requests, after `load_weights`."""

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank's part of a whole Hugging Face tensor equals it, bit for bit."""
