"""The interface of a generation engine, and the requests and outputs that pass through it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from megarl.data.image_processor import Placed
from megarl.data.sample import Finish, Ids, Key, Routes
from megarl.reshard.expert_weights import ExpertUpdate


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Nothing comes from the model's generation config."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    """One response to generate."""

    key: Key
    ids: Ids  # the prompt, and any response so far
    sampling: Sampling
    seed: int  # with a token's position, it decides that token's draw
    trains: bool = True  # false in validation, whose samples need no routes
    images: tuple[Placed, ...] = field(default=(), kw_only=True)  # in `ids`


@dataclass(frozen=True)
class Output:
    """The tokens that a request has generated since its last output."""

    key: Key
    ids: Sequence[int]  # the new tokens, with the stop id
    logprobs: Sequence[float]  # after temperature, top-k and top-p
    finish: Finish | None  # None: aborted or flushed
    # From an engine that records them, if there are new ids: the routes of the request's tokens,
    # its prompt included, that no earlier output had. The last id has none yet.
    routes: Routes | None = None


class Engine(Protocol):
    """Generates tokens for many requests at once, with weights that the trainer sends.

    The ranks of one replica must make the same calls in the same order.
    """

    tokens_per_step: int  # the most that one `step` adds to a request

    def submit(self, request: Request) -> None:
        """Queues a request. No unfinished request may have the same key."""

    def step(self) -> list[Output]:
        """Advances each request by up to `tokens_per_step`, and returns those that finished."""

    def abort(self, keys: Collection[Key]) -> list[Output]:
        """Withdraws requests, and returns what they have generated. One may just have finished."""

    def flush(self) -> list[Output]:
        """Returns the tokens generated so far. The requests stay, with their KV cache."""

    def idle(self) -> bool:
        """Whether it has no request left."""

    def sleep(self) -> None:
        """Frees the device's memory, weights included. No request may be unfinished."""

    def unmapped(self) -> int:
        """The bytes that `sleep` freed, but that torch still counts as allocated."""

    def load_weights(
        self, buckets: Iterable[dict[str, Tensor]], experts: ExpertUpdate | None = None
    ) -> None:
        """Replaces every weight, asleep or awake, and forgets what the old ones computed.

        Routed experts come in `experts`, which is read first, or else whole in `buckets`. Only
        requests that were flushed just before keep their KV cache. A tensor that `engine_cuts`
        names for this engine may be NaN outside this rank's part.
        """

    def wake(self) -> None:
        """Makes a sleeping engine ready for requests, after `load_weights`."""

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank's part of a whole Hugging Face tensor equals it, bit for bit."""
