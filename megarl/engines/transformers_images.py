"""Running a transformers model on ids with images, wherever else its image token may stand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from megarl.data.image_processor import Placed, joined_pixels
from megarl.models.families import family_named
from megarl.models.spec import ModelSpec
from megarl.models.vision_family import VisionFamily


def auto_class(spec: ModelSpec) -> Any:
    """What builds the whole model, with its head."""
    if spec.tower:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def memory_name(spec: ModelSpec, name: str) -> str:
    """A text-only model's name for a tensor, as `auto_class` has it."""
    family = family_named(spec.family)
    return family.memory_name(name) if isinstance(family, VisionFamily) else name


@contextmanager
def with_images(
    model: Any, ids: Tensor, images: Sequence[Sequence[Placed]]
) -> Iterator[dict[str, Tensor]]:
    """Yields the model's arguments for a batch of ids, each row of which has its `images`.

    transformers finds an image by its tokens' id, which the model may have sampled too. So it is
    shown other ids, while its embedding still gets the true ones.
    """
    in_order = [image for row in images for image in row]
    if not in_order:
        yield {"input_ids": ids}
        return
    token = in_order[0].processor.token
    shown = np.full(ids.shape, 0 if token else 1)
    for row, own in enumerate(images):
        for image in own:
            shown[row, image.places] = token
    arrays = {"input_ids": shown, **joined_pixels(in_order)}
    if in_order[0].processor.is_tiled:
        arrays["pixel_values"] = arrays["pixel_values"][None]
    else:
        arrays["mm_token_type_ids"] = (shown == token).astype(np.int32)
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,)):
        yield {name: torch.from_numpy(array).to(ids.device) for name, array in arrays.items()}
