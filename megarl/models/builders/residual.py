"""What ends a branch, which Megatron calls bias-dropout-add."""

from collections.abc import Callable

import torch
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from megarl.models.blocks.residual import SLOTS, NormedResidual, Residual
from megarl.models.builders.kit import Kit, bound


class AddToStream(torch.nn.Module):
    """Adds a branch's output to the stream. A subclass that does more overrides `add`."""

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def add(self, stream: Tensor, output: Tensor) -> Tensor:
        """Both are [tokens, 1, hidden]; with sequence parallelism, this rank's tokens."""
        return torch.add(stream, output, alpha=self.scale)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        """Megatron first asks for a function, and then calls that."""
        return self._with_bias

    def _with_bias(
        self, output_and_bias: tuple[Tensor, Tensor | None], stream: Tensor, dropout: float
    ) -> Tensor:
        output, bias = output_and_bias
        if bias is not None:
            output = output + bias
        return self.add(stream, output)


class AddNormedToStream(AddToStream):
    def __init__(self, kit: Kit, hidden: int) -> None:
        super().__init__()
        self.norm = kit.norm(kit.config, hidden, kit.config.layernorm_epsilon)

    def add(self, stream: Tensor, output: Tensor) -> Tensor:
        return stream + self.norm(output)


def build_residual(block: Residual, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    setattr(slots, SLOTS[block.branch], bound(AddToStream, scale=block.scale))


def build_normed_residual(
    block: NormedResidual, slots: TransformerLayerSubmodules, kit: Kit
) -> None:
    setattr(slots, SLOTS[block.branch], bound(AddNormedToStream, kit=kit, hidden=block.hidden))
