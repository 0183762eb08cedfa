"""The dense MLP."""

from dataclasses import dataclass
from typing import Literal

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, PassSettings, Traffic
from megarl.models.entry import Entry, Shape, interleaved, split


@dataclass(frozen=True)
class MLP(Block):
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    hidden: int
    width: int
    name: str = "mlp"  # Hugging Face's, for the module
    module: str = "mlp"  # Megatron's
    activation: Literal["silu", "gelu_tanh"] = "silu"
    joined: bool = False  # the files have one tensor for the gate and the up projection

    recomputed = True

    def entries(self, layout: Layout) -> list[Entry]:
        tp = layout.tp
        gate_and_up: dict[str, Shape] = {
            f"{self.name}.gate_proj.weight": (self.width, self.hidden),
            f"{self.name}.up_proj.weight": (self.width, self.hidden),
        }
        down = f"{self.name}.down_proj.weight"
        down_shape = (self.hidden, self.width)
        first = interleaved(f"{self.module}.linear_fc1.weight", gate_and_up, parts=tp, tp=tp)
        return [
            first.joined(f"{self.name}.gate_up_proj.weight") if self.joined else first,
            split(f"{self.module}.linear_fc2.weight", down, down_shape, 1, tp),
        ]

    def activations(self, settings: PassSettings) -> Activations:
        width = self.width / settings.layout.tp
        inner = 3 * width  # gate, up and their product
        if self.activation != "silu":  # no kernel fuses it with the product, so its output stays
            inner += width
        return Activations(
            kept=settings.stream(self.hidden) + inner,
            recomputed=inner,
            forward_peak=inner,
            backward_peak=2 * width,
        )

    def traffic(self, layout: Layout) -> Traffic:
        return Traffic(tp=2 * self.hidden)

    def split_problem(self, tp: int) -> str | None:
        if self.width % tp:
            return f"can't split this model's MLP width of {self.width}"
        return None
