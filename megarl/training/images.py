"""A pack's images on their way to the tower."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.data.image_packing import share_of
from megarl.data.image_processor import joined_pixels
from megarl.data.packing import Pack
from megarl.models.builders.tower import ImageRows


def image_rows(
    pack: Pack, groups: ProcessGroups, upload: Callable[[np.ndarray], Tensor]
) -> ImageRows | None:
    """What the first chunk needs of the pack's images, if it has any."""
    if pack.images is None:
        return None
    outputs = pack.images.outputs
    rows = pack.images.tokens
    if groups.layout.sequence_parallel:
        share = len(pack.tokens) // groups.layout.tp
        is_own = rows // share == groups.tp.rank()
        outputs = outputs[is_own]
        rows = rows[is_own] % share
    rank = groups.cp.rank() * groups.layout.tp + groups.tp.rank()
    own, others = share_of(pack.images.distinct, rank, groups.layout.cp * groups.layout.tp)
    pixels = joined_pixels(own) if own else {}
    return ImageRows(
        pixels={name: upload(values) for name, values in pixels.items()},
        others=others,
        groups=(groups.tp, groups.cp),
        outputs=upload(outputs).long(),
        rows=upload(rows).long(),
    )
