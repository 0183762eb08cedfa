"""Where the images of a pack's samples go, and the positions that M-RoPE gives their tokens."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from megarl.data.image_processor import Placed
from megarl.data.sample import Ids, Sample


class PackImages(NamedTuple):
    """The images of a pack, as one context-parallel rank holds it."""

    distinct: list[Placed]  # the tower's input, in which no image comes twice
    outputs: Ids  # rows of the tower's output
    tokens: Ids  # the token that each of those fills
    positions: Ids | None  # [tokens, 3]. None: the pack's own will do


def image_positions(tokens: int, images: Sequence[Placed]) -> Ids:
    """The time, row and column of each token of a sequence. Text has all three equal.

    An image takes as many positions as its longer side has tokens.
    """
    positions = np.arange(tokens, dtype=np.int32)[:, None].repeat(3, axis=1)
    for image in images:
        if not image.width:
            continue
        count = len(image.places)
        rows, columns = np.divmod(np.arange(count), image.width)
        start = positions[image.places[0]].copy()
        positions[image.places] = start + np.stack([0 * rows, rows, columns], axis=1)
        positions[image.places[-1] + 1 :] -= count - max(image.width, count // image.width)
    return positions


def pack_images(
    samples: Sequence[Sample], keys: Sequence[np.ndarray], size: int, cp: int, cp_rank: int
) -> PackImages | None:
    """For each sample, `keys` has its tokens' places in the whole pack, which has `size`."""
    if not any(sample.images for sample in samples):
        return None
    distinct: dict[str, Placed] = {}
    first_outputs: dict[str, int] = {}
    output_of_token = np.full(size, -1, np.int32)
    positions = np.zeros((size, 3), np.int32)
    outputs = 0
    for sample, in_pack in zip(samples, keys, strict=False):  # padding has keys too
        positions[in_pack] = image_positions(len(in_pack), sample.images)
        for image in sample.images:
            if image.digest not in distinct:
                distinct[image.digest] = image
                first_outputs[image.digest] = outputs
                outputs += len(image.places)
            own = first_outputs[image.digest] + np.arange(len(image.places))
            output_of_token[in_pack[image.places]] = own

    share = slice(cp_rank, None, cp)
    tokens = np.flatnonzero(output_of_token[share] >= 0).astype(np.int32)
    has_rows = any(image.width for image in distinct.values())
    own_positions = positions[share].copy() if has_rows else None
    return PackImages(
        list(distinct.values()), output_of_token[share][tokens], tokens, own_positions
    )


def share_of(
    images: Sequence[Placed], rank: int, ranks: int
) -> tuple[list[Placed], tuple[int, int]]:
    """A rank's run of whole images, and the tokens of those before and after it.

    The tokens are cut into equal parts, and an image goes to the rank whose part has its middle.
    """
    tokens = np.array([len(image.places) for image in images])
    middles = tokens.cumsum() - tokens / 2
    owners = middles * ranks // tokens.sum()
    own = list(compress(images, owners == rank))
    return own, (int(tokens[owners < rank].sum()), int(tokens[owners > rank].sum()))
