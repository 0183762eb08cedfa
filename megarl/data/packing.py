"""Packs: micro-batches of samples laid end to end, without padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.data.image_packing import PackImages, pack_images
from megarl.data.sample import ROUTES, Floats, Ids, Routes, Sample


class PackRoutes(NamedTuple):
    """The experts of a pack's tokens, in the layers of one pipeline stage."""

    experts: Routes
    is_known: NDArray[np.bool_]  # for each token. The others route for themselves


@dataclass
class Pack:
    """One micro-batch, as one context-parallel rank holds it.

    A segment is one sample's tokens. A row is a token whose successor is trained.
    """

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
    routes: PackRoutes | None = None  # None: no token has any
    images: PackImages | None = None
    teacher: str | None = None  # the role that grades all its samples, in distillation


def build_pack(
    bundles: Sequence[Sequence[Sample]],
    columns: dict[str, Floats],
    cp: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
) -> Pack:
    """Lays bundles end to end. A bundle's samples share a prompt, which is laid out once.

    `columns` have a value for each trained token. Without bundles, the pack is only padding.

    A CP rank takes every `cp`-th token, which spreads the head's rows evenly wherever the
    prompts lie. A last segment with no rows makes each rank's share a multiple of `multiple`.
    """
    segments = []
    keys = []
    rows = []
    targets = []
    routes = []  # of the segments that have some, each with the place of its first token
    end = 0
    for samples in bundles:
        # The prompt's last token stays with each response, whose first token it predicts.
        shared = np.arange(end, end + len(samples[0].prompt_ids) - 1)
        for i, sample in enumerate(samples):
            prompt = sample.prompt_ids[-1:] if i else sample.prompt_ids
            # A response's last token is only ever a target.
            segments.append(np.concatenate([prompt, sample.response_ids[:-1]]))
            if ROUTES in sample.inputs:
                routes.append((end, sample.inputs[ROUTES][-len(segments[-1]) :]))
            end += len(segments[-1])
            own = np.arange(end - len(sample.response_ids), end)
            keys.append(np.concatenate([shared, own]))
            trained = sample.mask
            rows.append(own[trained])
            targets.append(sample.response_ids[trained])

    padding = -end % (cp * multiple) if end else cp * multiple
    if padding:
        segments.append(np.zeros(padding, np.int32))
        keys.append(np.arange(end, end + padding))

    # A segment's tokens are the last of those that it attends to.
    positions = [
        np.arange(len(attended) - len(segment), len(attended))
        for segment, attended in zip(segments, keys, strict=True)
    ]
    responses = [np.full(len(own_rows), i) for i, own_rows in enumerate(rows)]
    all_rows = _join(rows)
    on_this_rank = all_rows % cp == cp_rank
    return Pack(
        tokens=_join(segments)[cp_rank::cp].copy(),
        positions=_join(positions)[cp_rank::cp].copy(),
        bounds=_bounds(segments),
        keys=_join(keys),
        key_bounds=_bounds(keys),
        rows=all_rows[on_this_rank] // cp,
        targets=_join(targets)[on_this_rank],
        responses=_join(responses)[on_this_rank],
        places=np.flatnonzero(on_this_rank).astype(np.int32),
        columns={name: values[on_this_rank] for name, values in columns.items()},
        routes=_pack_routes(routes, end + padding, slice(cp_rank, None, cp)),
        images=pack_images(list(chain(*bundles)), keys, end + padding, cp, cp_rank),
    )


def _pack_routes(
    segments: Sequence[tuple[int, Routes]], tokens: int, share: slice
) -> PackRoutes | None:
    """Lays the segments' routes out as their tokens are, and takes this CP rank's share."""
    if not segments:
        return None
    _, like = segments[0]
    experts = np.zeros((tokens, *like.shape[1:]), like.dtype)
    is_known = np.zeros(tokens, bool)
    for start, routes in segments:
        experts[start : start + len(routes)] = routes
        is_known[start : start + len(routes)] = True
    return PackRoutes(np.ascontiguousarray(experts[share]), is_known[share].copy())


def _bounds(parts: Sequence[np.ndarray]) -> Ids:
    """Where each part starts once they are joined, and where the last one ends."""
    return np.cumsum([0, *map(len, parts)], dtype=np.int32)


def _join(parts: Sequence[np.ndarray]) -> Ids:
    """Concatenates the parts, of which there may be none."""
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)
