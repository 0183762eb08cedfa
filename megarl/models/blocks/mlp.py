"""The dense MLP."""

from dataclasses import dataclass

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, PassSettings, Traffic
from megarl.models.entry import Entry, Shape, interleaved, split


@dataclass(frozen=True)
class MLP(Block):
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    hidden: int
    width: int

    recomputed = True

    def entries(self, tp: int) -> list[Entry]:
        gate_and_up: dict[str, Shape] = {
            "mlp.gate_proj.weight": (self.width, self.hidden),
            "mlp.up_proj.weight": (self.width, self.hidden),
        }
        down_shape = (self.hidden, self.width)
        return [
            interleaved("mlp.linear_fc1.weight", gate_and_up, parts=tp, tp=tp),
            split("mlp.linear_fc2.weight", "mlp.down_proj.weight", down_shape, 1, tp),
        ]

    def activations(self, settings: PassSettings) -> Activations:
        width = self.width / settings.layout.tp
        inner = 3 * width  # gate, up and their product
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
