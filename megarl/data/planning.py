"""Chooses which samples go into which pack, on which rank, from their summaries alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from megarl.data.sample import Summary

# A shared prompt's keys and values are copied for each response. They are at most about this
# share of a token's activations.
_COPIED_SHARE = 8  # one in so many
_OPEN_BUNDLES = 16  # of one prompt, that a sample tries. With all, it would take quadratic time

Counts = TypeVar("Counts", int, NDArray[np.intp])


@dataclass
class Bundle:
    """Samples with one prompt, which is computed once."""

    members: list[int]  # the samples' places in the batch
    length: int  # what it takes of a token budget


def added_length(tokens: Counts, prompt_tokens: Counts) -> Counts:
    """What a sample takes of a token budget, in a bundle that already has its prompt."""
    return tokens - prompt_tokens + prompt_tokens // _COPIED_SHARE


def bundle(batch: Sequence[Summary], limit: int) -> list[Bundle]:
    """Puts samples with the same prompt together. Only a bundle of one is longer than `limit`."""
    by_prompt: dict[bytes, list[Bundle]] = {}
    for i, sample in enumerate(batch):
        bundles = by_prompt.setdefault(sample.prompt_digest, [])
        added = added_length(sample.tokens, sample.prompt_tokens)
        for candidate in bundles[-_OPEN_BUNDLES:]:
            if candidate.length + added <= limit:
                candidate.members.append(i)
                candidate.length += added
                break
        else:
            bundles.append(Bundle([i], sample.tokens - 1))
    return list(chain.from_iterable(by_prompt.values()))


def deal(costs: NDArray[np.float64], ranks: int) -> NDArray[np.intp]:
    """The rank of each item. Each, costliest first, goes to the rank with the least load."""
    owners = np.empty(len(costs), np.intp)
    loads = np.zeros(ranks)
    waiting = np.argsort(-costs, kind="stable")
    while len(waiting):
        items = waiting[:ranks]
        takers = np.argsort(loads, kind="stable")[: len(items)]
        # All take one at once, up to the first whose load is above an earlier one's new load.
        least_after = np.minimum.accumulate(loads[takers] + costs[items])
        count = 1 + np.count_nonzero(loads[takers[1:]] <= least_after[:-1])
        owners[items[:count]] = takers[:count]
        loads[takers[:count]] += costs[items[:count]]
        waiting = waiting[count:]
    return owners


def plan_packs(
    lengths: Sequence[int], costs: Sequence[float], budget: int, multiple: int = 1, fewest: int = 1
) -> list[list[int]]:
    """One rank's packs, as indices of `lengths`.

    Each item, costliest first, goes to the cheapest pack that has room. Only an item longer than
    `budget` exceeds it, alone. There are `fewest` packs or more, and a multiple of `multiple`, of
    which some may be empty.
    """
    share = sorted(range(len(lengths)), key=lambda i: -costs[i])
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
