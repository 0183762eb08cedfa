"""Which rank writes which routes of a step's samples."""

from collections.abc import Sequence

import numpy as np

from megarl.cluster.world import World
from megarl.data.sample import ROUTES, Routes, Sample
from megarl.data.summaries import Summaries

ONE_FILE_BYTES = 2**30  # more than this doesn't go through rank 0


def routes_to_write(
    held: Sequence[Sample], batch: Summaries, world: World
) -> tuple[dict[int, Routes], int | None]:
    """This rank's routes by their line in the step, and its part's number. All ranks call it."""
    counts = batch.column("lines")
    first_lines = counts.cumsum() - counts
    places = batch.places([sample.key for sample in held])
    by_line = {
        number: line.inputs[ROUTES]
        for sample, place in zip(held, places, strict=True)
        for number, line in enumerate(sample.lines, int(first_lines[place]))
        if ROUTES in line.inputs
    }
    own_bytes = sum(routes.nbytes for routes in by_line.values())
    if world.stack(np.array(own_bytes)).sum() > ONE_FILE_BYTES:
        return by_line, world.rank
    parcels = world.gather_to_first(by_line)
    return {line: routes for parcel in parcels for line, routes in parcel.items()}, None
