"""The kinds of request beyond a plain response, and the stop strings that end one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megarl.data.row import Row
from megarl.data.sample import Ids
from megarl.engines.engine import Request

Decode = Callable[[Ids], str]
_MARGIN_TOKENS = 4  # a piece of text may decode otherwise at its start: a space, half a character


@dataclass(frozen=True)
class EpisodeRequest(Request):
    """One episode to run. Its `max_tokens` is the limit of each line's response."""

    row: Row = field(kw_only=True)


@dataclass(frozen=True)
class Call(Request):
    """One turn of an episode. Its key has the episode's group, and a number of its own."""

    stop: tuple[str, ...] = ()  # beside `rollout.stop`


@dataclass(frozen=True)
class StopStrings:
    """Finds where a response first spells a stop string."""

    decode: Decode
    of_run: Sequence[str]

    def of(self, request: Request) -> list[str]:
        own = request.stop if isinstance(request, Call) else ()
        return [*self.of_run, *own]

    def find_end(self, ids: Ids, checked: int, strings: Sequence[str]) -> int | None:
        """The fewest of `ids` whose text holds a string. The first `checked` of them hold none."""
        reach = max(len(string.encode()) for string in strings) + _MARGIN_TOKENS
        start = max(checked - reach, 0)

        def holds_one(end: int) -> bool:
            text = self.decode(ids[start:end])
            return any(string in text for string in strings)

        if not holds_one(len(ids)):
            return None
        return next(end for end in range(checked + 1, len(ids) + 1) if holds_one(end))
