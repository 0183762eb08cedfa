"""Writes the routes of a step's samples, wherever those are held."""

from collections.abc import Sequence
from pathlib import Path

from megarl.cluster.world import World
from megarl.data.route_files import route_files, write_routes
from megarl.data.sample import ROUTES, Sample, Summary
from megarl.monitor.guard import LogGuard

ONE_FILE_BYTES = 2**30  # more than this doesn't go through rank 0


def keep_routes(
    samples_file: Path,
    held: Sequence[Sample],
    batch: Sequence[Summary],
    world: World,
    guard: LogGuard,
    step: int,
) -> None:
    """All ranks call it. `batch` is in the order of the file's lines."""
    if world.rank == 0:
        with guard.writing("the routes", step):
            for path in route_files(samples_file):  # of a step that is run again
                path.unlink()

    first_lines = {}
    line_count = 0
    for summary in batch:
        first_lines[summary.key] = line_count
        line_count += len(summary.lines) or 1
    by_line = {
        number: line.inputs[ROUTES]
        for sample in held
        for number, line in enumerate(sample.lines, first_lines[sample.key])
        if ROUTES in line.inputs
    }
    total_bytes = sum(world.gather(sum(routes.nbytes for routes in by_line.values())))
    in_parts = total_bytes > ONE_FILE_BYTES
    if not in_parts:
        parcels = world.exchange([by_line, *[{}] * (world.size - 1)])
        by_line = {line: routes for parcel in parcels for line, routes in parcel.items()}
    if by_line:
        with guard.writing("the routes", step):
            write_routes(samples_file, by_line, world.rank if in_parts else None)
