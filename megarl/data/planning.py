"""Chooses which samples go into which pack, on which rank, from their summaries alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from megarl.data.sample import Summary

# A shared prompt's keys and values are copied for each response. They are at most about this
# share of a token's activations.
_COPIED_SHARE = 1 / 8


@dataclass
class Bundle:
    """Samples with one prompt, which is computed once."""

    members: list[int]  # the samples' places in the batch
    length: int  # what it takes of a token budget


def bundle(batch: Sequence[Summary], limit: int) -> list[Bundle]:
    """Puts samples with the same prompt together. Only a bundle of one is longer than `limit`."""
    by_prompt: dict[bytes, list[Bundle]] = {}
    for i, sample in enumerate(batch):
        bundles = by_prompt.setdefault(sample.prompt_digest, [])
        copied = int(_COPIED_SHARE * sample.prompt_tokens)
        added = sample.tokens - sample.prompt_tokens + copied
        for candidate in bundles:
            if candidate.length + added <= limit:
                candidate.members.append(i)
                candidate.length += added
                break
        else:
            bundles.append(Bundle([i], sample.tokens - 1))
    return list(chain.from_iterable(by_prompt.values()))


def plan_packs(
    lengths: Sequence[int],
    costs: Sequence[float],
    ranks: int,
    budget: int,
    multiple: int = 1,
    fewest: int = 1,
    equally_many: bool = False,
    ties: Sequence[Sequence[int]] | None = None,
) -> list[list[list[int]]]:
    """For each rank, its packs, as indices of `lengths`. Ranks and packs are balanced by cost.

    Only an item longer than `budget` exceeds it, alone. Every rank gets `fewest` packs or
    more, and a multiple of `multiple`, of which some may be empty. With `equally_many`, all ranks
    get the same number. `ties` divides all items into sets, each of which stays on one rank.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    load = np.zeros(ranks)
    if ties is None:
        ties = [[i] for i in range(len(lengths))]
    for tied in sorted(ties, key=lambda tied: -sum(costs[i] for i in tied)):
        rank = int(load.argmin())
        shares[rank] += tied
        load[rank] += sum(costs[i] for i in tied)
    while True:
        plan = [_fill(share, lengths, costs, budget, multiple, fewest) for share in shares]
        counts = {len(packs) for packs in plan}
        if not equally_many or len(counts) == 1:
            return plan
        fewest = max(counts)


def _fill(
    share: list[int],
    lengths: Sequence[int],
    costs: Sequence[float],
    budget: int,
    multiple: int,
    fewest: int,
) -> list[list[int]]:
    """One rank's packs. Each item, costliest first, goes to the cheapest pack that has room."""
    tokens = sum(min(lengths[i], budget) for i in share)
    count = max(fewest, math.ceil(tokens / budget))
    count += -count % multiple
    packs: list[list[int]] = [[] for _ in range(count)]

    most_packs = len(share) + count + multiple
    pack_tokens = np.zeros(most_packs)
    pack_costs = np.zeros(most_packs)
    for i in share:
        taken = pack_tokens[: len(packs)]
        with_room = np.flatnonzero((taken == 0) | (taken + lengths[i] <= budget))
        if len(with_room):
            choice = int(with_room[pack_costs[with_room].argmin()])
        else:
            choice = len(packs)
            packs += [[] for _ in range(multiple)]
        packs[choice].append(i)
        pack_tokens[choice] += lengths[i]
        pack_costs[choice] += costs[i]
    return [sorted(pack) for pack in packs]
