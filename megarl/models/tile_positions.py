"""A correction to the tower of SmolVLM and Idefics3 in transformers 5.17.

It finds a patch's position by rounding a fraction to the pixels' dtype. In bfloat16 some patches
then get their neighbour's, unless a tile's side is a power of two of them. vLLM's are exact.
"""

from typing import Any

from torch import Tensor, nn


def keep_tile_positions_exact(model: nn.Module) -> None:
    """Has any such tower in the model see float32 pixels, as far as its first convolution."""
    for name, module in model.named_modules():
        if name.endswith("vision_model.embeddings"):
            module.register_forward_pre_hook(_widen, with_kwargs=True)
            module.get_submodule("patch_embedding").register_forward_pre_hook(_narrow)


def _widen(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"pixel_values": kwargs["pixel_values"].float()}


def _narrow(convolution: Any, args: tuple[Tensor]) -> Tensor:
    (pixels,) = args
    return pixels.to(convolution.weight.dtype)
