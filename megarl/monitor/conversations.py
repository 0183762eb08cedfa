"""An episode's tokens as text, with what the model sampled told apart from what it only read."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from megarl.data.sample import Ids, Sample


class Passage(NamedTuple):
    """A run of a line's tokens. Only sampled ones are trained on."""

    kind: Literal["prompt", "sampled", "inserted"]
    text: str


def passages(sample: Sample, decode: Callable[[Ids], str]) -> list[Passage]:
    """All of a sample's lines, in order. Each begins with its prompt."""
    found = []
    for line in sample.lines:
        found.append(Passage("prompt", decode(line.prompt_ids)))
        ids = line.response_ids
        spans = [(0, len(ids))] if line.spans is None else line.spans.tolist()
        done = 0
        for start, end in spans:
            if start > done:
                found.append(Passage("inserted", decode(ids[done:start])))
            if end > start:
                found.append(Passage("sampled", decode(ids[start:end])))
            done = end
    return found
