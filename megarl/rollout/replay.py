"""A replayed step. Each of its files is read by one rank, which deals its samples out."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

import numpy as np

from megarl.cluster.world import World
from megarl.data.route_files import RouteFormat, attach_routes, route_files, route_names
from megarl.data.sample import Key, Sample
from megarl.data.sample_files import files_of_step, join_lines, read_file
from megarl.job import Job

_KEY = np.dtype([("group", np.int64), ("member", np.int64)])
_ROUTED = np.dtype([("line", np.int64), ("file", np.int64)])
Numbered = list[tuple[int, Sample]]  # lines, each with its number in the step


def replayed_samples(path: Path, job: Job, world: World) -> list[Sample]:
    """This rank's share of a step, with its routes if those are followed. All ranks call it."""
    files = files_of_step(path)
    limits = job.spec.vocab, job.config.max_sequence_tokens
    lines = [
        line
        for file in files[world.rank :: world.size]
        for line in read_file(file, *limits, job.place_image)
    ]
    numbers = list(range(len(lines))) if files == [path] else _places_by_key(lines, world)
    own = _deal(list(zip(numbers, lines, strict=True)), world)
    if job.route_format:
        _attach_own_routes(path, dict(own), job.route_format, world)
    return join_lines(line for _, line in own)


def _places_by_key(lines: list[Sample], world: World) -> list[int]:
    """The place of each of this rank's lines among all ranks', in the order of their keys."""
    counts = world.stack(np.array(len(lines)))
    keys = world.join(np.array([line.key for line in lines], _KEY), counts)
    places = np.lexsort((keys["member"], keys["group"])).argsort()
    first = counts[: world.rank].sum()
    return list(places[first : first + len(lines)].tolist())


def _deal(lines: Numbered, world: World) -> Numbered:
    """Gives the samples to the ranks in turn, each with all its lines. Returns this rank's."""
    turns: dict[Key, int] = {}
    hands = defaultdict[int, Numbered](list)
    for number, line in lines:
        turn = turns.setdefault(line.key, len(turns))
        hands[(world.rank + turn) % world.size].append((number, line))
    received = world.exchange([hands.get(rank) for rank in range(world.size)])
    return sorted(chain.from_iterable(filter(None, received)), key=lambda numbered: numbered[0])


def _attach_own_routes(path: Path, own: dict[int, Sample], form: RouteFormat, world: World) -> None:
    """The ranks share out the files' headers, so that each opens only those that it needs."""
    files = route_files(path)
    listed = [
        (int(name), place)
        for place in range(world.rank, len(files), world.size)
        for name in route_names(files[place])
    ]
    routed = world.join(np.array(listed, _ROUTED))
    by_file = defaultdict[int, dict[int, Sample]](dict)
    for line, place in routed[np.isin(routed["line"], list(own))].tolist():
        by_file[place][line] = own[line]
    for place, by_line in by_file.items():
        attach_routes(files[place], by_line, form)
