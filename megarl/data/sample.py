"""What travels from an engine to the trainer."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length"]


class Key(NamedTuple):
    """A sample's identity. Groups go by position, so a repeated prompt is another group."""

    group: int
    member: int


@dataclass
class Sample:
    """One token sequence: a prompt and all that follows it. Only some ranks hold it.

    Tokens outside `spans`, such as a user's later turns or a tool's replies, are inserted: the
    model reads them, and they count in no loss. `logprobs` and `versions` leave them out.
    """

    key: Key
    prompt_ids: Ids
    response_ids: Ids
    logprobs: Floats  # the engine's, under the distribution that it drew from
    versions: Ids  # for each token, the finished steps behind the weights that sampled it
    finish: Finish | None = None
    reward: float = 0.0
    extras: dict[str, float] = field(default_factory=dict)  # other numbers from the reward
    failed: bool = False  # the reward crashed, timed out or was no number
    data_source: str = ""  # of its row
    spans: Ids | None = None  # [n, 2], the trained ranges of `response_ids`. None: all of it

    @property
    def mask(self) -> NDArray[np.bool_]:
        """For each of `response_ids`, whether it is trained."""
        if self.spans is None:
            return np.ones(len(self.response_ids), bool)
        mask = np.zeros(len(self.response_ids), bool)
        for start, end in self.spans:
            mask[start:end] = True
        return mask


def spans_of(mask: ArrayLike) -> Ids:
    """The ranges in which a mask is true, as `Sample.spans` holds them."""
    edges = np.diff(np.asarray(mask, np.int8), prepend=0, append=0)
    return np.flatnonzero(edges).reshape(-1, 2).astype(np.int32)


@dataclass(frozen=True)
class Summary:
    """What every rank learns of every sample."""

    key: Key
    prompt_tokens: int
    response_tokens: int  # the trained ones, which set its weight in a loss or a statistic
    finish: Finish | None
    reward: float
    extras: dict[str, float]
    prompt_digest: bytes
    surprisal: float  # minus the sum of the engine's log-probs
    failed: bool = False
    oldest: int = 0  # the version of its first token
    inserted_tokens: int = 0  # the untrained ones after the prompt

    @classmethod
    def of(cls, sample: Sample) -> "Summary":
        trained = int(sample.mask.sum())
        return cls(
            key=sample.key,
            prompt_tokens=len(sample.prompt_ids),
            response_tokens=trained,
            finish=sample.finish,
            reward=sample.reward,
            extras=sample.extras,
            prompt_digest=hashlib.blake2b(sample.prompt_ids.tobytes(), digest_size=16).digest(),
            surprisal=-float(sample.logprobs.sum()),
            failed=sample.failed,
            oldest=int(sample.versions[0]),
            inserted_tokens=len(sample.response_ids) - trained,
        )

    @property
    def tokens(self) -> int:
        """All of them, which set its cost."""
        return self.prompt_tokens + self.response_tokens + self.inserted_tokens
