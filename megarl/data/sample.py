"""What travels from an engine to the trainer."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megarl.data.episode import Course, Transcript

if TYPE_CHECKING:
    from megarl.data.image_processor import Placed

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length"]
# The experts that each token went to: [tokens, expert layers, top k].
Routes = NDArray[Any]  # of `route_dtype`
ROUTES = "routes"  # their name in `Sample.inputs`


def route_dtype(experts: int) -> type[np.uint8] | type[np.uint16]:
    """The smallest type that holds an expert's number."""
    return np.uint8 if experts <= 256 else np.uint16


class Key(NamedTuple):
    """A sample's identity. Groups go by position, so a repeated prompt is another group."""

    group: int
    member: int


@dataclass
class Sample:
    """One token sequence: a prompt and all that follows it. Only some ranks hold it.

    Tokens outside `spans`, such as a user's later turns or a tool's replies, are inserted: the
    model reads them, and they count in no loss. `logprobs` and `versions` leave them out.

    An episode is one sample too. If its agent rewrote the history, its other token sequences are
    in `later_lines`, and share all of its fields but the tokens.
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
    left_out: bool = False  # it has no reward, and counts in no baseline, loss or mean score
    spans: Ids | None = None  # [n, 2], the trained ranges of `response_ids`. None: all of it
    # What the model reads beside the ids, such as ROUTES. Each has a row for every token that
    # runs through the model: those of the prompt and the response, except the very last.
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    later_lines: list["Sample"] = field(default_factory=list)
    course: Course | None = None  # of an episode
    transcript: Transcript | None = None
    images: tuple["Placed", ...] = ()  # of the prompt and of inserted tokens, in order

    @property
    def lines(self) -> list["Sample"]:
        """Each of its token sequences, as a sample of its own."""
        if not self.later_lines:
            return [self]
        return [
            replace(
                self,
                prompt_ids=line.prompt_ids,
                response_ids=line.response_ids,
                logprobs=line.logprobs,
                versions=line.versions,
                spans=line.spans,
                inputs=line.inputs,
                images=line.images,
                later_lines=[],
            )
            for line in (self, *self.later_lines)
        ]

    @property
    def is_failed_episode(self) -> bool:
        """Then it has no reward and is not trained on. It may have no response either."""
        return self.course is not None and self.course.failed

    @property
    def mask(self) -> NDArray[np.bool_]:
        """For each of `response_ids`, whether it is trained."""
        if self.spans is None:
            return np.ones(len(self.response_ids), bool)
        mask = np.zeros(len(self.response_ids), bool)
        for start, end in self.spans:
            mask[start:end] = True
        return mask

    def prompt_digest(self) -> bytes:
        """Equal for samples whose prompts can be computed once: same ids, inputs and images."""
        digest = hashlib.blake2b(self.prompt_ids.tobytes(), digest_size=16)
        shared = len(self.prompt_ids) - 1  # each response computes the last token for itself
        for name, rows in sorted(self.inputs.items()):
            digest.update(name.encode())
            digest.update(rows[:shared].tobytes())
        for image in self.images:
            if image.places[0] < len(self.prompt_ids):
                digest.update(repr(image.key).encode())
        return digest.digest()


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
    inserted_tokens: int = 0  # the untrained ones after the prompt, later lines' prompts included
    data_source: str = ""
    left_out: bool = False
    course: Course | None = None  # of an episode
    lines: tuple["Summary", ...] = ()  # of an episode that has several

    @classmethod
    def of(cls, sample: Sample) -> "Summary":
        if not sample.later_lines:
            return cls._of_line(sample)
        lines = tuple(cls._of_line(line) for line in sample.lines)
        trained = sum(line.response_tokens for line in lines)
        return replace(
            lines[0],
            response_tokens=trained,
            surprisal=sum(line.surprisal for line in lines),
            oldest=min(line.oldest for line in lines),
            inserted_tokens=sum(line.tokens for line in lines) - lines[0].prompt_tokens - trained,
            lines=lines,
        )

    @classmethod
    def _of_line(cls, sample: Sample) -> "Summary":
        trained = int(sample.mask.sum())
        return cls(
            key=sample.key,
            prompt_tokens=len(sample.prompt_ids),
            response_tokens=trained,
            finish=sample.finish,
            reward=sample.reward,
            extras=sample.extras,
            prompt_digest=sample.prompt_digest(),
            surprisal=-float(sample.logprobs.sum()),
            failed=sample.failed,
            data_source=sample.data_source,
            left_out=sample.left_out,
            oldest=int(sample.versions[0]) if trained else 0,
            inserted_tokens=len(sample.response_ids) - trained,
            course=sample.course,
        )

    @property
    def tokens(self) -> int:
        """All of them, which set its cost."""
        return self.prompt_tokens + self.response_tokens + self.inserted_tokens
