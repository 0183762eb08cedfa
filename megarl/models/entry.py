"""How one Megatron parameter is made of Hugging Face tensors, and how TP ranks split it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
PADDING = ""  # the name of a run that belongs to no tensor


class Weight(Protocol):
    """A parameter, or something that computes one whenever it is asked."""

    def detach(self) -> "Tensor": ...

    def __hash__(self) -> int: ...


class Run(NamedTuple):
    """`length` slices of the Hugging Face tensor `name`, from `start`."""

    name: str
    start: int
    length: int


class Stack(NamedTuple):
    """The experts of a parameter of the shape [local experts, rows, columns]."""

    experts: int  # in the layer
    local: int  # on each EP rank, which has a consecutive run of them
    fused: bool  # the files have one tensor for all experts, and not one for each


@dataclass(frozen=True)
class Entry:
    """One Megatron parameter: `runs` laid end to end along `dim`, then cut among TP ranks.

    With a `stack`, that describes one expert's matrix, and the ranks that cut it are ETP ranks.
    Unless the stack is fused, a run's name then has `{expert}` in the place of the number.
    """

    parameter: str
    shapes: dict[str, Shape]  # of the Hugging Face tensors in it
    runs: list[Run]
    dim: int
    shard_length: int | None  # None: every TP rank holds it whole
    tied: bool = False  # it is on the first pipeline stage, and the last has a copy
    stack: Stack | None = None
    buffer: bool = False  # it never changes, and is float32 whatever the model's precision
    # Releases keep it in float32. Passes and engines round it, but its master and exports don't.
    stored_in_float32: bool = False

    def prefixed(self, megatron: str, hugging_face: str) -> "Entry":
        """The same entry with a prefix before each kind of name."""
        return replace(
            self,
            parameter=megatron + self.parameter,
            shapes={hugging_face + name: shape for name, shape in self.shapes.items()},
            runs=[
                run if run.name == PADDING else run._replace(name=hugging_face + run.name)
                for run in self.runs
            ],
        )

    def joined(self, name: str) -> "Entry":
        """The same entry, for files that hold its tensors as the rows of one, in their order."""
        starts = {}
        rows = 0
        for part, shape in self.shapes.items():
            starts[part] = rows
            rows += shape[0]
        runs = [Run(name, starts[run.name] + run.start, run.length) for run in self.runs]
        return replace(self, shapes={name: (rows, *shape[1:])}, runs=runs)


def replicated(parameter: str, name: str, shape: Shape) -> Entry:
    """One tensor that every TP rank holds whole."""
    return Entry(parameter, {name: shape}, [Run(name, 0, shape[0])], 0, None)


def split(parameter: str, name: str, shape: Shape, dim: int, tp: int) -> Entry:
    """One tensor cut along `dim`. If `tp` doesn't divide it, the last shard is padded."""
    length = shape[dim]
    return Entry(parameter, {name: shape}, [Run(name, 0, length)], dim, shard_length(length, tp))


def interleaved(parameter: str, shapes: dict[str, Shape], parts: int, tp: int) -> Entry:
    """Several tensors joined by rows: the first of `parts` parts of each, then the second, ..."""
    rows = {name: shape[0] for name, shape in shapes.items()}
    runs = [
        Run(name, part * count // parts, count // parts)
        for part in range(parts)
        for name, count in rows.items()
    ]
    return Entry(parameter, shapes, runs, 0, sum(rows.values()) // tp)


def shard_length(length: int, tp: int) -> int:
    return -(-length // tp)
