"""The RMS norms inside a layer."""

from dataclasses import dataclass

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, Branch, PassSettings
from megarl.models.entry import Entry, replicated, split
from megarl.models.heads import local_heads


@dataclass(frozen=True)
class InputNorm(Block):
    """A norm on the input of attention or of the MLP."""

    branch: Branch
    name: str  # Hugging Face's, for the module
    hidden: int

    @property
    def module(self) -> str:
        """Megatron's name for it."""
        return "input_layernorm" if self.branch == "attention" else "pre_mlp_layernorm"

    def entries(self, layout: Layout) -> list[Entry]:
        return [replicated(f"{self.module}.weight", f"{self.name}.weight", (self.hidden,))]

    def activations(self, settings: PassSettings) -> Activations:
        return Activations(kept=settings.stream(self.hidden))


@dataclass(frozen=True)
class HeadNorms(Block):
    """A norm on each head's query and on each head's key. It follows its Attention block."""

    heads: int
    kv_heads: int
    head_dim: int

    def entries(self, layout: Layout) -> list[Entry]:
        shape = (self.head_dim,)
        return [
            replicated("self_attention.q_layernorm.weight", "self_attn.q_norm.weight", shape),
            replicated("self_attention.k_layernorm.weight", "self_attn.k_norm.weight", shape),
        ]

    def activations(self, settings: PassSettings) -> Activations:
        heads, kv_heads = local_heads(self.heads, self.kv_heads, settings.layout.tp)
        return Activations(kept=(heads + 2 * kv_heads) * self.head_dim)  # the whole projection


@dataclass(frozen=True)
class ProjectionNorms(HeadNorms):
    """One norm over all heads' queries, and one over all their keys."""

    def entries(self, layout: Layout) -> list[Entry]:
        widths = {"q": self.heads * self.head_dim, "k": self.kv_heads * self.head_dim}
        return [
            split(
                f"self_attention.{kind}_layernorm.weight",
                f"self_attn.{kind}_norm.weight",
                (width,),
                0,
                layout.tp,
            )
            for kind, width in widths.items()
        ]

    def split_problem(self, tp: int) -> str | None:
        if self.kv_heads % tp:
            return f"can't split this model's {self.kv_heads} KV heads, which share a norm"
        return None
