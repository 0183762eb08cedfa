"""Samples laid end to end, and the choice of which go together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.data.sample import Floats, Ids, Sample


@dataclass
class Pack:
    """One micro-batch, as one context-parallel rank holds it."""

    tokens: Ids
    positions: Ids
    bounds: Ids  # of the segments in the whole pack; attention stays within a segment
    rows: Ids  # the tokens whose hidden states the head scores
    targets: Ids  # the token that follows each row
    columns: dict[str, Floats]  # the loss's inputs, one value for each row


def build_pack(
    samples: Sequence[Sample],
    columns: dict[str, Floats],
    cp: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
) -> Pack:
    """`columns` have a value for each response token. Without samples the pack is a filler.

    A CP rank takes every `cp`-th token, which spreads the head's rows evenly wherever the
    prompts lie. A last segment with no rows makes each rank's share a multiple of `multiple`.
    """
    # A response's last token is only ever a target.
    segments = [np.concatenate([s.prompt_ids, s.response_ids[:-1]]) for s in samples]
    total = sum(map(len, segments))
    if spare := -total % (cp * multiple) if total else cp * multiple:
        segments.append(np.zeros(spare, np.int32))
    bounds = np.cumsum([0, *map(len, segments)], dtype=np.int32)
    rows = _join(
        [
            np.arange(end - len(s.response_ids), end)
            for s, end in zip(samples, bounds[1:], strict=False)
        ]
    )
    mine = rows % cp == cp_rank
    return Pack(
        tokens=_join(segments)[cp_rank::cp].copy(),
        positions=_join([np.arange(len(segment)) for segment in segments])[cp_rank::cp].copy(),
        bounds=bounds,
        rows=rows[mine] // cp,
        targets=_join([s.response_ids for s in samples])[mine],
        columns={name: values[mine] for name, values in columns.items()},
    )


def _join(parts: Sequence[np.ndarray]) -> Ids:
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)


def plan_packs(
    lengths: Sequence[int],
    costs: Sequence[float],
    ranks: int,
    budget: int,
    multiple: int = 1,
    fewest: int = 1,
) -> list[list[list[int]]]:
    """For each rank, its packs, as indices of samples. Ranks and packs are balanced by cost.

    Only a sample longer than `budget` exceeds it, alone. Every rank gets `fewest` packs or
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
    """Each sample, costliest first, goes to the cheapest open pack that has room."""
    fewest = max(fewest, -(-sum(min(lengths[i], budget) for i in share) // budget))
    packs: list[list[int]] = [[] for _ in range(fewest + -fewest % multiple)]
    used, load = np.zeros((2, len(share) + len(packs) + multiple))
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
