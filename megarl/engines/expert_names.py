"""How Hugging Face's files name experts, and where transformers keeps them in memory.

The trainer has its own table of names. This one is separate so that it can check that.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from megarl.reshard.expert_weights import Matrix

_LAYER = r"model\.layers\.(?P<layer>\d+)\.(?:mlp|block_sparse_moe)\."
_SINGLE = re.compile(_LAYER + r"experts\.(?P<expert>\d+)\.(?P<module>\w+)\.weight")
_STACKED = re.compile(_LAYER + r"(?P<module>input_linear|output_linear)\.weight")
_MATRICES: dict[str, tuple[Matrix, ...]] = {
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "w1": ("gate",),
    "w3": ("up",),
    "w2": ("down",),
    "input_linear": ("gate", "up"),
    "output_linear": ("down",),
}
# Routers that transformers renames as it loads them: Mixtral's and Granite's.
_RENAMED = {
    ".block_sparse_moe.gate.": ".mlp.gate.",
    ".block_sparse_moe.router.layer.": ".block_sparse_moe.router.",
}


class ExpertTensor(NamedTuple):
    """What a tensor of the files holds."""

    layer: int
    expert: int | None  # None: all of them, stacked
    matrices: tuple[Matrix, ...]  # joined by rows

    def split(self, tensor: Tensor) -> dict[Matrix, Tensor]:
        """The tensor's matrices, each with a first dimension for the experts."""
        stacked = tensor if self.expert is None else tensor[None]
        return dict(zip(self.matrices, stacked.chunk(len(self.matrices), dim=1), strict=True))


def expert_tensor(name: str) -> ExpertTensor | None:
    """None for a tensor that belongs to no routed expert."""
    match = _SINGLE.fullmatch(name) or _STACKED.fullmatch(name)
    if not match:
        return None
    expert = int(match["expert"]) if match.re is _SINGLE else None
    return ExpertTensor(int(match["layer"]), expert, _MATRICES[match["module"]])


def transformers_name(name: str) -> str:
    """transformers' name for a tensor of the files that belongs to no routed expert."""
    for in_files, in_memory in _RENAMED.items():
        name = name.replace(in_files, in_memory)
    return name


def in_transformers(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """The files' tensor `name`, as a view of `tensors`, which have transformers' names."""
    found = expert_tensor(name)
    if found is None:
        return tensors[transformers_name(name)]
    stack = "down_proj" if found.matrices == ("down",) else "gate_up_proj"
    block = "block_sparse_moe" if found.expert is None else "mlp"  # only Granite's keeps its name
    stacked = tensors[f"model.layers.{found.layer}.{block}.experts.{stack}"]
    if found.expert is None:
        return stacked
    if f"model.layers.{found.layer}.mlp.experts.{stack}_bias" in tensors:  # gpt-oss's
        rows = stacked[found.expert].T
        return {"gate": rows[0::2], "up": rows[1::2], "down": rows}[found.matrices[0]]
    if stack == "down_proj":
        return stacked[found.expert]
    gate, up = stacked[found.expert].chunk(2)
    return gate if found.matrices == ("gate",) else up
