"""The order in which a layer with a state reads a pack: shared prompts first, then the rest.

A shared prompt is read once. Each of its responses starts from the prompt's last state, and from
its last inputs to the convolution.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from megarl.kernels.delta_rule import Bounds

Upload = Callable[[np.ndarray], Tensor]


class Segmented(Protocol):
    """What is needed of a `Pack`, which explains these."""

    bounds: np.ndarray
    keys: np.ndarray
    key_bounds: np.ndarray


class SharedPrompts(NamedTuple):
    """The prompts that several segments continue. `prompt` and `tails` count from 1; 0 is none."""

    bounds: Bounds
    order: Tensor  # the pack's tokens, with those of these prompts first
    inverse: Tensor  # the way back
    prompt: Tensor  # for each segment, the one that it continues
    tails: Tensor  # for each segment, that prompt's last tokens among all of theirs: [.., taps]


class Recurrence(NamedTuple):
    """A pack's segments without the shared prompts, and those prompts if there are any."""

    bounds: Bounds
    shared: SharedPrompts | None


def recurrence_of(pack: Segmented, taps: int, upload: Upload) -> Recurrence:
    """It covers the whole pack, and not only this CP rank's tokens."""
    lengths = np.diff(pack.bounds)
    borrowed = np.diff(pack.key_bounds) - lengths  # the tokens that an earlier segment holds
    if not borrowed.any():
        return Recurrence(_bounds(lengths, upload), None)

    origins = pack.keys[pack.key_bounds[:-1]]  # where each segment's prompt starts
    starts, first_borrowers = np.unique(origins[borrowed > 0], return_index=True)
    sizes = borrowed[borrowed > 0][first_borrowers]
    prompt = np.where(np.isin(origins, starts), np.searchsorted(starts, origins) + 1, 0)
    inherited = np.append(0, sizes)[prompt]

    is_own = np.ones(pack.bounds[-1], bool)
    for start, size in zip(starts, sizes, strict=True):
        is_own[start : start + size] = False
    order = np.argsort(is_own, kind="stable")

    back = np.arange(taps)[::-1]
    ends = np.append(0, sizes.cumsum())[prompt]
    tails = np.where(back < inherited[:, None], ends[:, None] - back, 0)
    indices = map(upload, [order, np.argsort(order), prompt, tails])
    shared = SharedPrompts(_bounds(sizes, upload), *indices)
    return Recurrence(_bounds(lengths + borrowed - inherited, upload), shared)


def _bounds(lengths: Sequence[int] | np.ndarray, upload: Upload) -> Bounds:
    bounds = np.cumsum([0, *lengths], dtype=np.int64)
    return Bounds(upload(bounds), torch.from_numpy(bounds))
