"""The gated delta net, which takes attention's place in most layers of a hybrid model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, Cache, PassSettings, Traffic
from megarl.models.entry import PADDING, Entry, Run, Shape, replicated, split

CHUNK = 64  # tokens between two states that the delta rule writes down
_ALIGNMENT = 16  # numbers. The fastest matrix products need widths that are a multiple of this


@dataclass(frozen=True)
class DeltaHeads:
    """A delta net's sizes. Each key head serves some consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def group(self) -> int:
        """The value heads of one key head."""
        return self.value_heads // self.key_heads

    @property
    def widths(self) -> dict[str, int]:
        """The channels that belong to one key head, in the order of the trainer's projection."""
        keys = self.key_dim
        values = self.group * self.value_dim
        return {"q": keys, "k": keys, "v": values, "b": self.group, "a": self.group, "z": values}

    def width(self, parts: str) -> int:
        """The sum of some of `widths`."""
        return sum(self.widths[part] for part in parts)


@dataclass(frozen=True)
class DeltaNet(Block):
    """Linear attention with a state for each value head. TP and CP ranks split the key heads."""

    hidden: int
    heads: DeltaHeads
    interleaved: bool  # the files keep a key head's rows together, as Qwen3-Next's do

    def entries(self, layout: Layout) -> list[Entry]:
        tp = layout.tp
        heads = self.heads
        output_shape = (self.hidden, heads.value_heads * heads.value_dim)
        vectors = [
            split("a_log", "A_log", (heads.value_heads,), 0, tp),
            split("dt_bias", "dt_bias", (heads.value_heads,), 0, tp),
            replicated("norm", "norm.weight", (heads.value_dim,)),
        ]
        entries = [
            self._projection(tp),
            self._convolution(tp),
            *(replace(entry, stored_in_float32=True) for entry in vectors),
            split("linear_proj.weight", "out_proj.weight", output_shape, 1, tp),
        ]
        return [entry.prefixed("self_attention.", "linear_attn.") for entry in entries]

    def projection_rows(self, tp: int) -> int:
        """Of one TP rank's input projection, which may end with padding."""
        rows = self.heads.key_heads // tp * self.heads.width("qkvbaz")
        return rows + -rows % _ALIGNMENT

    def _projection(self, tp: int) -> Entry:
        """The files' input projections as one matrix, with each key head's rows together."""
        heads = self.heads
        joined = ("qkvz", "ba") if self.interleaved else ("qkv", "z", "b", "a")
        tensors = {f"in_proj_{parts}.weight": parts for parts in joined}
        local = heads.key_heads // tp
        rows = self.projection_rows(tp)
        padding = rows - local * heads.width("qkvbaz")
        runs = []
        for head in range(heads.key_heads):
            runs += self._runs(head, tensors, self.interleaved)
            if padding and (head + 1) % local == 0:
                runs.append(Run(PADDING, 0, padding))
        shapes: dict[str, Shape] = {
            name: (heads.key_heads * heads.width(parts), self.hidden)
            for name, parts in tensors.items()
        }
        return Entry("linear_qkv.weight", shapes, runs, 0, rows)

    def _convolution(self, tp: int) -> Entry:
        heads = self.heads
        name = "conv1d.weight"
        rows = heads.key_heads * heads.width("qkv")
        runs = []
        for head in range(heads.key_heads):
            runs += self._runs(head, {name: "qkv"}, interleaved=False)
        return Entry("convolution", {name: (rows, 1, heads.taps)}, runs, 0, rows // tp)

    def _runs(self, head: int, tensors: dict[str, str], interleaved: bool) -> list[Run]:
        """A key head's rows, in the trainer's order. `tensors` gives the parts that each holds."""
        heads = self.heads
        runs = {}
        for name, parts in tensors.items():
            for index, part in enumerate(parts):
                before = heads.width(parts[:index])
                if interleaved:
                    start = head * heads.width(parts) + before
                else:
                    start = heads.key_heads * before + head * heads.width(part)
                runs[part] = Run(name, start, heads.width(part))
        return [runs[part] for part in heads.widths if part in runs]

    def flops(self, tokens: int) -> float:
        return super().flops(tokens) + self._state_flops(tokens)

    @cached_property
    def _state(self) -> int:
        """The numbers in the states of all heads."""
        return self.heads.value_heads * self.heads.key_dim * self.heads.value_dim

    def _state_flops(self, tokens: int) -> float:
        """Each token reads the state with its key, writes to it, and reads it with its query."""
        return 3 * 2 * self._state * tokens

    def _busiest(self, layout: Layout) -> int:
        """The key heads of the CP rank with the most, times the number of CP ranks."""
        return math.ceil(self.heads.key_heads / layout.tp / layout.cp) * layout.cp

    def idle_flops(self, tokens: int, layout: Layout) -> float:
        excess = self._busiest(layout) * layout.tp / self.heads.key_heads - 1
        return excess * self._state_flops(tokens)

    def activations(self, settings: PassSettings) -> Activations:
        """With recompute, the convolution and the delta rule keep only their input."""
        heads = self.heads
        busiest = self._busiest(settings.layout)
        mixed = busiest * heads.width("qkvba")
        values = heads.key_heads / settings.layout.tp * heads.width("v")
        kept = settings.stream(self.hidden) + mixed + 3 * values  # z, and around the norm
        # q, k and v; each chunk's triangle; and first states, which take at most as much again.
        inner = 2 * mixed + busiest * heads.group * CHUNK
        # The input in order, convolved and split; the rule's three results; and the chunks' states.
        states = busiest * self._state / heads.key_heads / CHUNK
        scratch = 3 * mixed + 3 * busiest * heads.width("v") + states
        return Activations(
            kept + inner, recomputed=inner, forward_peak=mixed + scratch, backward_peak=2 * scratch
        )

    def traffic(self, layout: Layout) -> Traffic:
        exchanged = self.heads.width("qkvba") + self.heads.width("v")
        return Traffic(tp=2 * self.hidden, cp=self.heads.key_heads // layout.tp * exchanged)

    def cache(self, engine_tp: int) -> Cache:
        heads = self.heads
        tail = (heads.taps - 1) * heads.key_heads * heads.width("qkv")
        # The state is float32, and so counts twice.
        return Cache(0, None, state=(2 * self._state + tail) // engine_tp)

    def split_problem(self, tp: int) -> str | None:
        if self.heads.key_heads % tp:
            return f"can't split the {self.heads.key_heads} key heads of this model's delta nets"
        return None

    def layout_problem(self, layout: Layout) -> str | None:
        heads = self.heads.key_heads // layout.tp
        if layout.cp > heads:
            return (
                f"parallel.cp={layout.cp} needs a delta net's key head for each rank, "
                f"and at parallel.tp={layout.tp} there are {heads}."
            )
        return None
