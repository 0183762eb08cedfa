"""What travels from an engine to the trainer."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length"]


class Key(NamedTuple):
    """A sample's identity. Groups go by position, so a repeated prompt is another group."""

    group: int
    member: int


@dataclass
class Sample:
    """One response, as the ids that the engine sampled. Only some ranks hold it."""

    key: Key
    prompt_ids: Ids
    response_ids: Ids
    logprobs: Floats  # the engine's, under the distribution that it drew from
    versions: Ids  # for each token, the finished steps behind the weights that sampled it
    finish: Finish | None = None
    reward: float = 0.0
    extras: dict[str, float] = field(default_factory=dict)  # other numbers from the reward
    failed: bool = False  # the reward crashed, timed out or was no number


@dataclass(frozen=True)
class Summary:
    """What every rank learns of every sample."""

    key: Key
    prompt_tokens: int
    response_tokens: int
    finish: Finish | None
    reward: float
    extras: dict[str, float]
    prompt_digest: bytes
    surprisal: float  # minus the sum of the engine's log-probs
    failed: bool = False
    oldest: int = 0  # the version of its first token

    @classmethod
    def of(cls, s: Sample) -> "Summary":
        digest = hashlib.blake2b(s.prompt_ids.tobytes(), digest_size=16).digest()
        return cls(
            s.key, len(s.prompt_ids), len(s.response_ids), s.finish, s.reward, s.extras, digest,
            -float(s.logprobs.sum()), s.failed, int(s.versions[0]),
        )  # fmt: skip

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens
