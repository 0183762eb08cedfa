"""The end of a branch."""

from dataclasses import dataclass

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, Branch, PassSettings
from megarl.models.entry import Entry, replicated

SLOTS = {"attention": "self_attn_bda", "mlp": "mlp_bda"}  # in Megatron's layer


@dataclass(frozen=True)
class Residual(Block):
    """Adds the output of attention or of the MLP, times `scale`, to the stream."""

    branch: Branch
    scale: float = 1.0


@dataclass(frozen=True)
class NormedResidual(Block):
    """Adds the output of attention or of the MLP to the stream, after a norm."""

    branch: Branch
    name: str  # Hugging Face's, for the norm
    hidden: int

    def entries(self, layout: Layout) -> list[Entry]:
        parameter = f"{SLOTS[self.branch]}.norm.weight"
        return [replicated(parameter, f"{self.name}.weight", (self.hidden,))]

    def activations(self, settings: PassSettings) -> Activations:
        return Activations(kept=settings.stream(self.hidden))
