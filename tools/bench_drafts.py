"""Estimates what drafts without a draft model would gain on samples that a run has kept.

megarl has no such drafts. The estimate decodes the kept responses again, in step with each other.
A draft is what last followed a response's latest tokens anywhere in its group, as far as the group
has been decoded. Its tokens are accepted while they equal the kept ones.

A token step is priced as if each drafted token were a row, and drafting itself as free.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

MATCH_TOKENS = (8, 4, 2, 1)  # the longest match wins
DRAFT_TOKENS = 4
# Milliseconds of a token step at the 1.5B shape on an H100, with about 1K of context.
ROWS = (8, 64, 256)
STEP_MS = (2.18, 2.52, 4.38)

Sample = tuple[list[int], list[int]]  # a prompt's ids, and its response's


class Drafter:
    """Remembers where each run of tokens was last seen in one group."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def extend(self, ids: list[int], tokens: list[int]) -> None:
        """Appends `tokens` to `ids`, and notes what came before each."""
        for token in tokens:
            for length in MATCH_TOKENS:
                self._seen[tuple(ids[-length:])] = (ids, len(ids))
            ids.append(token)

    def draft(self, ids: list[int], tokens: int) -> list[int]:
        for length in MATCH_TOKENS:
            if found := self._seen.get(tuple(ids[-length:])):
                source, start = found
                return source[start : start + tokens]
        return []


@dataclass
class Row:
    """A response that is being decoded again."""

    drafter: Drafter
    ids: list[int]
    left: list[int]

    def next_tokens(self, draft_tokens: int) -> int:
        """How many tokens one step yields: the accepted ones, and the draw after them."""
        draft = self.drafter.draft(self.ids, draft_tokens)
        accepted = 0
        for drafted, kept in zip(draft, self.left[:-1], strict=False):
            if drafted != kept:
                break
            accepted += 1
        return accepted + 1

    def advance(self, tokens: int) -> None:
        self.drafter.extend(self.ids, self.left[:tokens])
        self.left = self.left[tokens:]


class Decoded(NamedTuple):
    milliseconds: float
    drafted_steps: list[int]  # the tokens that each yielded to its row


def decode(groups: list[list[Sample]], places: int) -> Decoded:
    """Decodes one batch. Drafts fill the `places` that its rows leave, so only in its tail."""
    rows = []
    for group in groups:
        drafter = Drafter()
        for prompt, response in group:
            rows.append(Row(drafter, [], prompt + response))
            rows[-1].advance(len(prompt))

    milliseconds = 0.0
    drafted_steps = []
    while rows := [row for row in rows if row.left]:
        draft_tokens = int(np.clip(places // len(rows) - 1, 0, DRAFT_TOKENS))
        milliseconds += np.interp(len(rows) * (1 + draft_tokens), ROWS, STEP_MS)
        counts = [row.next_tokens(draft_tokens) for row in rows]
        for row, count in zip(rows, counts, strict=True):
            row.advance(count)
        if draft_tokens:
            drafted_steps += counts
    return Decoded(milliseconds, drafted_steps)


def read_groups(path: Path) -> list[list[Sample]]:
    groups = defaultdict(list)
    for line in path.read_bytes().splitlines():
        sample = json.loads(line)
        groups[sample["group"]].append((sample["prompt_ids"], sample["response_ids"]))
    return list(groups.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="a run's samples/step_N.jsonl")
    args = parser.parse_args()

    batches = [read_groups(path) for path in args.files]
    for path, groups in zip(args.files, batches, strict=True):
        if sum(map(len, groups)) > ROWS[-1]:
            parser.error(f"{path} has over {ROWS[-1]} samples. Keep its first {ROWS[-1]} lines")

    plain_ms = sum(decode(groups, places=0).milliseconds for groups in batches)
    for places in (64, 128, 256):
        decoded = [decode(groups, places) for groups in batches]
        tokens = np.concatenate([batch.drafted_steps for batch in decoded]).mean()
        gain = plain_ms / sum(batch.milliseconds for batch in decoded)
        print(f"{places:3} places: {tokens:.2f} tokens in a drafted step, and {gain:.2f}x as fast")


if __name__ == "__main__":
    main()
