"""The summaries of a whole step as one table, so that no rank loops over others' samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megarl.data.sample import Finish, Key, Sample, Summary

if TYPE_CHECKING:
    from megarl.cluster.world import World

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Rows = NDArray[Any]  # of a structured type

# The fields of `Summary` that are columns as they are.
_PLAIN = {
    "reward": np.float64,
    "surprisal": np.float64,
    "prompt_tokens": np.int32,
    "response_tokens": np.int32,
    "inserted_tokens": np.int32,
    "oldest": np.int32,
    "failed": np.bool_,
    "left_out": np.bool_,
}
_CODED = {
    "group": np.int64,
    "member": np.int32,
    "prompt": np.uint64,  # the start of its digest
    "source": np.int32,  # its place in `sources`
    "lines": np.int32,  # their number
    "finish": np.int8,  # its place in `_FINISHES`
}
_FINISHES: tuple[Finish | None, ...] = (None, "stop", "length")
_DIGEST_BYTES = 8


@dataclass(frozen=True, eq=False)
class Summaries(Sequence[Summary]):
    """A row for each sample, in the order of their keys.

    Work on a whole step goes by `column`. A single `Summary` from here lacks its course and lines.
    """

    rows: Rows
    lines: Rows  # a row for each line of each sample
    sources: list[str]
    extra_names: list[str]

    @classmethod
    def of(cls, summaries: Sequence[Summary]) -> "Summaries":
        """The table of summaries that are in order already."""
        sources, extra_names = _names(summaries)
        rows = _encode(summaries, sources, extra_names)
        several = _encode(_several_lines(summaries), sources, extra_names)
        return cls(rows, _all_lines(rows, several), sources, extra_names)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> Summary:  # type: ignore[override]
        return self._decode(self.rows[place])

    def line(self, place: int) -> Summary:
        """The summary of one of `lines`."""
        return self._decode(self.lines[place])

    def column(self, name: str) -> NDArray[Any]:
        """One number for each sample. Callers must not change it."""
        if name not in self._columns:
            self._columns[name] = np.ascontiguousarray(self.rows[name])
        return self._columns[name]

    def line_column(self, name: str) -> NDArray[Any]:
        """One number for each line."""
        return self.column(name) if self.lines is self.rows else self.lines[name]

    def extra(self, name: str) -> NDArray[np.float64]:
        """A further number from each reward: NaN if it has none, and infinite if it is invalid."""
        if name not in self.extra_names:
            return np.full(len(self), math.nan)
        return self.column("extras")[:, self.extra_names.index(name)]

    @cached_property
    def tokens(self) -> NDArray[np.int64]:
        """All of each sample's, which set its cost."""
        before = self.column("prompt_tokens").astype(np.int64)
        return before + self.column("response_tokens") + self.column("inserted_tokens")

    @cached_property
    def is_cut(self) -> Mask:
        """For each sample, whether it ended at the length limit."""
        return np.equal(self.column("finish"), _FINISHES.index("length"))

    @cached_property
    def group_places(self) -> Indices:
        """For each sample, the number of groups before its own."""
        groups = self.column("group")
        places = np.zeros(len(groups), np.intp)
        np.cumsum(groups[1:] != groups[:-1], out=places[1:])
        return places

    def only(self, kept: Mask) -> "Summaries":
        """The table of some of the samples."""
        if kept.all():
            return self
        rows = self.rows.compress(kept)
        if self.lines is self.rows:
            return replace(self, rows=rows, lines=rows)
        lines = self.lines.compress(kept.repeat(self.column("lines")))
        return replace(self, rows=rows, lines=lines)

    def places(self, keys: Sequence[Key]) -> list[int | None]:
        """The place of each of a few keys, or None where it has none."""
        groups = self.column("group")
        members = self.column("member")
        places: list[int | None] = []
        for group, member in keys:
            start, end = groups.searchsorted(group), groups.searchsorted(group, "right")
            place = int(start + members[start:end].searchsorted(np.int32(member)))
            places.append(place if place < end and members[place] == member else None)
        return places

    @cached_property
    def _columns(self) -> dict[str, NDArray[Any]]:
        return {}

    def _decode(self, row: np.void) -> Summary:
        values: dict[str, Any] = dict(zip(self.rows.dtype.names or (), row.item(), strict=True))
        extras = zip(self.extra_names, row["extras"].tolist(), strict=True)
        return Summary(
            key=Key(values["group"], values["member"]),
            finish=_FINISHES[values["finish"]],
            extras={name: value for name, value in extras if not math.isnan(value)},
            prompt_digest=values["prompt"].to_bytes(_DIGEST_BYTES),
            data_source=self.sources[values["source"]],
            **{name: values[name] for name in _PLAIN},
        )


def summarise(held: Sequence[Sample], world: "World") -> Summaries:
    """The table of every rank's samples, in the order of their keys. All ranks call it."""
    own = [Summary.of(sample) for sample in held]
    sources_of_ranks, names_of_ranks = zip(*world.gather(_names(own)), strict=True)
    sources = sorted(set().union(*sources_of_ranks))
    extra_names = sorted(set().union(*names_of_ranks))
    rows = _by_key(world.join(_encode(own, sources, extra_names)))
    several = _by_key(world.join(_encode(_several_lines(own), sources, extra_names)))
    return Summaries(rows, _all_lines(rows, several), sources, extra_names)


def _names(summaries: Sequence[Summary]) -> tuple[list[str], list[str]]:
    """Their data sources, and the names of their extras."""
    sources = {summary.data_source for summary in summaries}
    return sorted(sources), sorted({name for summary in summaries for name in summary.extras})


def _several_lines(summaries: Sequence[Summary]) -> list[Summary]:
    """The lines of the samples that have more than one."""
    return [line for summary in summaries for line in summary.lines]


def _encode(summaries: Sequence[Summary], sources: list[str], extra_names: list[str]) -> Rows:
    fields = [*_PLAIN.items(), *_CODED.items(), ("extras", np.float64, (len(extra_names),))]
    source_places = {source: place for place, source in enumerate(sources)}
    records = [
        (
            *(getattr(summary, name) for name in _PLAIN),
            *summary.key,
            int.from_bytes(summary.prompt_digest[:_DIGEST_BYTES]),
            source_places[summary.data_source],
            len(summary.lines) or 1,
            _FINISHES.index(summary.finish),
            [_encode_extra(summary.extras.get(name)) for name in extra_names],
        )
        for summary in summaries
    ]
    return np.array(records, np.dtype(fields))


def _encode_extra(value: float | None) -> float:
    if value is None:
        return math.nan
    return value if math.isfinite(value) else math.inf


def _by_key(rows: Rows) -> Rows:
    """The rows in the order of their keys. Those of one key keep theirs."""
    groups, members = rows["group"].copy(), rows["member"].copy()
    follows = (groups[:-1] == groups[1:]) & (members[:-1] <= members[1:])
    is_in_order = follows | (groups[:-1] < groups[1:])
    return rows if is_in_order.all() else rows.take(np.lexsort((members, groups)))


def _all_lines(rows: Rows, several: Rows) -> Rows:
    """A sample's only line has the sample's own row."""
    if not len(several):
        return rows
    counts = rows["lines"]
    lines = rows.repeat(counts)
    lines[(counts > 1).repeat(counts)] = several
    return lines
