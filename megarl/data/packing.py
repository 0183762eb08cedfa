"""Samples laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.data.sample import Floats, Ids, Sample


@dataclass
class Pack:
    """One micro-batch, as one context-parallel rank holds it."""

    tokens: Ids
    positions: Ids
    bounds: Ids  # of the segments in the whole pack
    keys: Ids  # for each segment, the tokens that it attends to: a shared prompt, then its own
    key_bounds: Ids
    rows: Ids  # the tokens whose hidden states the head scores
    targets: Ids  # the token that follows each row
    responses: Ids  # for each row, which of the pack's responses it is in
    places: Ids  # for each row, its place among all the pack's trained tokens
    columns: dict[str, Floats]  # the loss's inputs, one value for each row


def build_pack(
    bundles: Sequence[Sequence[Sample]],
    columns: dict[str, Floats],
    cp: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
) -> Pack:
    """Lays bundles, whose samples share a prompt, end to end. Without any it is a filler.

    `columns` have a value for each trained token, and so has the pack a row for each.

    A CP rank takes every `cp`-th token, which spreads the head's rows evenly wherever the
    prompts lie. A last segment with no rows makes each rank's share a multiple of `multiple`.
    """
    segments = []
    keys = []
    rows = []
    targets = []
    end = 0
    for samples in bundles:
        # The prompt's last token stays with each response, whose first token it predicts.
        shared = np.arange(end, end + len(samples[0].prompt_ids) - 1)
        for i, sample in enumerate(samples):
            prompt = sample.prompt_ids[-1:] if i else sample.prompt_ids
            # A response's last token is only ever a target.
            segments.append(np.concatenate([prompt, sample.response_ids[:-1]]))
            end += len(segments[-1])
            own = np.arange(end - len(sample.response_ids), end)
            keys.append(np.concatenate([shared, own]))
            trained = sample.mask
            rows.append(own[trained])
            targets.append(sample.response_ids[trained])

    spare = -end % (cp * multiple) if end else cp * multiple
    if spare:
        segments.append(np.zeros(spare, np.int32))
        keys.append(np.arange(end, end + spare))
    positions = [np.arange(len(k) - len(s), len(k)) for s, k in zip(segments, keys, strict=True)]
    mine = _join(rows) % cp == cp_rank
    return Pack(
        tokens=_join(segments)[cp_rank::cp].copy(),
        positions=_join(positions)[cp_rank::cp].copy(),
        bounds=np.cumsum([0, *map(len, segments)], dtype=np.int32),
        keys=_join(keys),
        key_bounds=np.cumsum([0, *map(len, keys)], dtype=np.int32),
        rows=_join(rows)[mine] // cp,
        targets=_join(targets)[mine],
        responses=_join([np.full(len(r), i) for i, r in enumerate(rows)])[mine],
        places=np.flatnonzero(mine).astype(np.int32),
        columns={name: values[mine] for name, values in columns.items()},
    )


def _join(parts: Sequence[np.ndarray]) -> Ids:
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)
