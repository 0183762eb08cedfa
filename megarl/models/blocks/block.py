"""What the rest of megarl asks of a block."""

import math
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from megarl.cluster.layout import Layout
from megarl.models.entry import Entry

Branch = Literal["attention", "mlp"]


class PassSettings(NamedTuple):
    """What decides the size of a pass's activations, for each token."""

    layout: Layout
    longest: int = 0  # the tokens of the longest sequence
    float32: bool = False

    def stream(self, hidden: int) -> float:
        """A rank's share of one token's hidden state between blocks."""
        return hidden / self.layout.tp if self.layout.sequence_parallel else hidden


class Activations(NamedTuple):
    """A block's activations on one rank, in numbers for each token of its CP share."""

    kept: float = 0  # from the forward pass until the backward pass
    recomputed: float = 0  # the part of `kept` that selective recompute frees
    forward_peak: float = 0  # for a moment, in a pass without gradients
    backward_peak: float = 0  # for a moment, on top of `kept`
    weight_gradient: float = 0  # at the same moment, but for the whole pack and not for each token


class Traffic(NamedTuple):
    """What a rank exchanges in one pass through a block, in numbers for each of its tokens."""

    tp: float = 0
    cp: float = 0
    experts: float = 0


class Cache(NamedTuple):
    """A block's KV cache on one engine rank."""

    width: int  # numbers for each token
    window: int | None  # older tokens aren't read
    state: int = 0  # numbers for each sequence, however long it is


class Block:
    """One part of a layer. The defaults describe a part that has no tensors and costs nothing.

    A subclass is a frozen dataclass: equal blocks are counted, and worked out once.
    """

    recomputed: ClassVar[bool] = False  # whether selective recompute runs it again

    def entries(self, layout: Layout) -> list[Entry]:
        """Its parameters. Both kinds of name are relative to the layer."""
        return []

    @cached_property
    def parameters(self) -> int:
        """The elements of its matrices. Vectors are too small to count."""
        shapes = [shape for entry in self.entries(Layout()) for shape in entry.shapes.values()]
        return sum(math.prod(shape) for shape in shapes if len(shape) > 1)

    @cached_property
    def expert_parameters(self) -> int:
        """The part of `parameters` that EP and ETP ranks split, and TP ranks don't."""
        return 0

    @cached_property
    def replicated_parameters(self) -> int:
        """The part of `parameters` that every TP rank holds whole."""
        return 0

    def flops(self, tokens: int) -> float:
        """Of a forward pass over one sequence."""
        return 2 * self.parameters * tokens

    def idle_flops(self, tokens: int, layout: Layout) -> float:
        """What ranks could have done while they wait for the one with the largest share."""
        return 0

    def activations(self, settings: PassSettings) -> Activations:
        return Activations()

    def traffic(self, layout: Layout) -> Traffic:
        return Traffic()

    def cache(self, engine_tp: int) -> Cache | None:
        return None

    def split_problem(self, tp: int) -> str | None:
        """Why neither trainer nor engine can split it `tp` ways. It follows "parallel.tp=2"."""
        return None

    def layout_problem(self, layout: Layout) -> str | None:
        """Why the trainer can't run it in `layout`, as a whole sentence."""
        return None


Layer = tuple[Block, ...]
