"""Writes a step's samples while the ranks train on them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path

from megarl.cluster.world import World
from megarl.data.route_files import route_files, write_routes
from megarl.data.sample import Sample
from megarl.data.sample_files import part_files, part_path, sample_record, write_records
from megarl.data.summaries import Summaries
from megarl.data.tokenizer import Tokenizer
from megarl.monitor.guard import LogGuard
from megarl.monitor.kept_routes import routes_to_write

ONE_FILE_TOKENS = 2**23  # more than this doesn't go through rank 0


class SampleWriter:
    """Writes `samples/step_N.jsonl` from rank 0, or a part of a large step from each rank."""

    def __init__(self, world: World, tokenizer: Tokenizer, guard: LogGuard) -> None:
        self._world = world
        self._tokenizer = tokenizer
        self._guard = guard
        self._thread = ThreadPoolExecutor(1, "samples")
        self._writes: list[tuple[str, int, Future[None]]] = []  # each with its subject and step

    def start(
        self, path: Path, step: int, held: Sequence[Sample], batch: Summaries, with_routes: bool
    ) -> None:
        """Returns once the samples are with the ranks that write them. All ranks call it."""
        world = self._world
        if world.rank == 0:
            with self._guard.writing("the samples", step):
                for old in (path, *part_files(path), *route_files(path)):  # of a repeated step
                    old.unlink(missing_ok=True)
        world.barrier()

        if with_routes:
            by_line, part = routes_to_write(held, batch, world)
            if by_line:
                write = self._thread.submit(write_routes, path, by_line, part)
                self._writes.append(("the routes", step, write))
        if world.size > 1 and batch.tokens.sum() > ONE_FILE_TOKENS:
            self._write(part_path(path, world.rank, world.size), step, in_order(held))
        elif samples := _collect(held, world):
            self._write(path, step, samples)

    def wait(self) -> None:
        """Returns once this rank's files are written, or have failed with a warning."""
        while self._writes:
            what, step, write = self._writes.pop()
            with self._guard.writing(what, step):
                write.result()

    def _write(self, path: Path, step: int, samples: Sequence[Sample]) -> None:
        lines = (line for sample in samples for line in sample.lines)
        records = (sample_record(line, self._tokenizer) for line in lines)
        write = self._thread.submit(write_records, path, records)
        self._writes.append(("the samples", step, write))


def in_order(samples: Iterable[Sample]) -> list[Sample]:
    """In the order in which they are read, since only an image's first line holds it."""
    return sorted(samples, key=lambda sample: sample.key)


def _collect(held: Sequence[Sample], world: World) -> list[Sample]:
    """Brings every rank's samples to rank 0, in order. Their routes stay behind."""
    parcels = world.gather_to_first([_without_inputs(sample) for sample in held])
    return in_order(chain.from_iterable(parcels))


def _without_inputs(sample: Sample) -> Sample:
    later_lines = [replace(line, inputs={}) for line in sample.later_lines]
    return replace(sample, inputs={}, later_lines=later_lines)
