"""Images for vLLM, as the processed input that its own renderer would make.

vLLM's raw input finds an image by its token's id, which the model may have sampled too. This one
gives each image's place, and the very pixels that the trainer sees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from megarl.data.image_processor import Placed


class ImageInputs:
    """Makes vLLM's inputs. The requests of a group, which come in a row, share their tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._last_items: dict[str, Any] = {}  # by digest

    def prompt(
        self, ids: list[int], images: Sequence[Placed], version: int, cache_salt: str | None
    ) -> Any:
        """vLLM keeps the tower's outputs by a hash, in which is the `version` of the weights."""
        items = {
            image.digest: self._last_items.get(image.digest) or self._item(image)
            for image in images
        }
        self._last_items = items
        return mm_input(
            ids,
            MultiModalKwargsItems({"image": [items[image.digest] for image in images]}),
            {"image": [f"{image.digest}.{version}" for image in images]},
            {"image": [_placeholder(image) for image in images]},
            cache_salt=cache_salt,
        )

    def _item(self, image: Placed) -> Any:
        """One image's arguments for the model, with the rules by which vLLM batches them."""
        tensors = {name: torch.from_numpy(array) for name, array in image.pixels().items()}
        pixels = tensors["pixel_values"] = tensors["pixel_values"].to(self._dtype)
        sizes = torch.tensor([len(pixels)])
        joined = MultiModalFieldConfig.flat_from_sizes("image", sizes)
        stacked = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
        if image.processor.is_tiled:
            tensors["pixel_attention_mask"] = torch.ones_like(pixels[:, 0], dtype=torch.bool)
            tensors["num_patches"] = sizes
        fields = {name: joined if name.startswith("pixel_") else stacked for name in tensors}
        (item,) = MultiModalKwargsItems.from_hf_inputs(tensors, fields)["image"]
        return item


def _placeholder(image: Placed) -> Any:
    first = int(image.places[0])
    length = int(image.places[-1]) + 1 - first
    if length == len(image.places):
        return PlaceholderRange(first, length)
    is_embed = torch.zeros(length, dtype=torch.bool)  # tags stand between the tiles
    is_embed[torch.from_numpy(image.places - first).long()] = True
    return PlaceholderRange(first, length, is_embed)
