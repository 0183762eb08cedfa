"""The choice of which samples go together, from their summaries alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.data.sample import Summary

# A shared prompt's keys and values are copied for each response. They are at most about this
# share of a token's activations.
_COPIED_SHARE = 1 / 8


@dataclass
class Bundle:
    """Samples with one prompt, which is computed once."""

    members: list[int]
    length: int  # what it takes of a token budget


def bundle(batch: Sequence[Summary], limit: int) -> list[Bundle]:
    """Puts samples with the same prompt together. Only a bundle of one is longer than `limit`."""
    by_prompt: dict[bytes, list[Bundle]] = {}
    for i, sample in enumerate(batch):
        bundles = by_prompt.setdefault(sample.prompt_digest, [])
        more = sample.tokens - sample.prompt_tokens + int(_COPIED_SHARE * sample.prompt_tokens)
        found = next((b for b in bundles if b.length + more <= limit), None)
        if found:
            found.members.append(i)
            found.length += more
        else:
            bundles.append(Bundle([i], sample.tokens - 1))
    return [b for bundles in by_prompt.values() for b in bundles]


def plan_packs(
    lengths: Sequence[int],
    costs: Sequence[float],
    ranks: int,
    budget: int,
    multiple: int = 1,
    fewest: int = 1,
) -> list[list[list[int]]]:
    """For each rank, its packs, as indices of `lengths`. Ranks and packs are balanced by cost.

    Only an item longer than `budget` exceeds it, alone. Every rank gets `fewest` packs or
    more, and a multiple of `multiple`, of which some may be empty.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    load = np.zeros(ranks)
    for i in sorted(range(len(lengths)), key=lambda i: -costs[i]):
        rank = int(load.argmin())
        shares[rank].append(i)
        load[rank] += costs[i]
    return [_fill(share, lengths, costs, budget, multiple, fewest) for share in shares]


def _fill(
    share: list[int],
    lengths: Sequence[int],
    costs: Sequence[float],
    budget: int,
    multiple: int,
    fewest: int,
) -> list[list[int]]:
    """Each item, costliest first, goes to the cheapest open pack that has room."""
    fewest = max(fewest, -(-sum(min(lengths[i], budget) for i in share) // budget))
    packs: list[list[int]] = [[] for _ in range(fewest + -fewest % multiple)]
    most = len(share) + len(packs) + multiple
    used = np.zeros(most)
    load = np.zeros(most)
    for i in share:
        taken = used[: len(packs)]
        (fits,) = np.nonzero((taken == 0) | (taken + lengths[i] <= budget))
        choice = int(fits[load[fits].argmin()]) if len(fits) else len(packs)
        if choice == len(packs):
            packs += [[] for _ in range(multiple)]
        packs[choice].append(i)
        used[choice] += lengths[i]
        load[choice] += costs[i]
    return [sorted(pack) for pack in packs]
