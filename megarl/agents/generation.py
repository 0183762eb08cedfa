"""The one call through which an episode reaches an engine, and the token sequences it builds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from megarl.data.image_processor import Placed
from megarl.data.sample import Finish


@dataclass(frozen=True)
class Turn:
    """What the model sampled in one call. A subclass may add log-probs, versions and routes."""

    ids: Sequence[int]  # at least one, with the stop id or the tokens of a stop string
    finish: Finish


class Generate(Protocol):
    """Samples a turn after `ids`. One episode may have several calls under way, or cancel one.

    `stop` holds this call's own stop strings, beside the run's and the model's stop ids.
    `known` counts the ids that earlier turns of its line have read or sampled.
    """

    async def __call__(
        self,
        ids: Sequence[int],
        max_tokens: int,
        stop: Sequence[str],
        images: Sequence[Placed],
        known: int,
    ) -> Turn: ...


@dataclass
class Line:
    """One token sequence of an episode. It ends with a sampled token."""

    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)  # sampled and inserted
    turns: list[Turn] = field(default_factory=list)  # the very objects that `Generate` returned
    spans: list[tuple[int, int]] = field(default_factory=list)  # of each turn, in `response_ids`
    images: tuple[Placed, ...] = ()  # in the prompt and the inserted tokens

    def add(self, inserted: Sequence[int], turn: Turn) -> None:
        """Appends a turn, after the tokens that the template put before it."""
        self.response_ids.extend(inserted)
        start = len(self.response_ids)
        self.response_ids.extend(turn.ids)
        self.spans.append((start, len(self.response_ids)))
        self.turns.append(turn)
