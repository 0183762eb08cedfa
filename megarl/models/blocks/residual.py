"""The end of a branch."""

from dataclasses import dataclass

from megarl.models.blocks.block import Block, Branch


@dataclass(frozen=True)
class Residual(Block):
    """Adds the output of attention or of the MLP, times `scale`, to the stream."""

    branch: Branch
    scale: float = 1.0
