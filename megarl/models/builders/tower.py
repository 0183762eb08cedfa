"""transformers' vision tower inside the first chunk, and how its outputs reach the stream."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from megarl.models.qwen_tower import speed_up
from megarl.models.spec import ModelSpec
from megarl.models.tile_positions import keep_tile_positions_exact


@dataclass
class ImageRows:
    """This rank's share of a pack's images, and its rows of the stream that all of them fill."""

    pixels: dict[str, Tensor]  # empty if other ranks have all the images
    others: tuple[int, int]  # how many of the tower's outputs they make before and after this rank
    groups: tuple[ProcessGroup, ...]  # that share the images out
    outputs: Tensor  # of the tower, over all images
    rows: Tensor  # for each of those
    # [deep layers, rows, hidden], from when the embedding has run.
    deep: Tensor | None = None


class TowerModule(nn.Module):
    """The parts of transformers' model that aren't its language model, with no weights set."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        import transformers

        super().__init__()
        assert spec.tower
        self._no_images = (1 + spec.tower.deep_layers, 0, spec.hidden)  # the output's shape then
        config = transformers.AutoConfig.for_model(**spec.engine_config())
        with torch.device("meta"):
            whole = transformers.AutoModel.from_config(config, dtype=dtype)
        if hasattr(whole, "visual"):
            self.visual = _on_device(whole.visual, dtype, device)
            blocks = self.visual.blocks
            speed_up(self.visual)
        else:
            self.vision_model = _on_device(whole.vision_model, dtype, device)
            self.connector = whole.connector.to_empty(device=device)
            blocks = self.vision_model.encoder.layers
            keep_tile_positions_exact(self)
        # A token has many patches, whose activations would outweigh the language model's.
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def forward(
        self, pixel_values: Tensor | None = None, image_grid_thw: Tensor | None = None
    ) -> Tensor:
        """[1 + deep layers, tokens, hidden]: the embeddings, and what follows each deep layer."""
        if pixel_values is None:  # a rank without images joins the others' backward pass too
            weight = next(self.parameters())
            return weight.new_zeros(self._no_images, requires_grad=weight.requires_grad)
        if image_grid_thw is None:
            patches = self.vision_model(pixel_values.to(self.vision_model.dtype)).last_hidden_state
            return self.connector(patches).flatten(0, 1)[None]
        output = self.visual(pixel_values, grid_thw=image_grid_thw)
        return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])

    def share_over_tp(self, sequence_parallel: bool) -> None:
        """Has Megatron add up the TP ranks' gradients, each of which is of a rank's own images.

        Without sequence parallelism every rank has sent each row's gradient, so it takes the mean.
        """
        mark = "sequence_parallel" if sequence_parallel else "average_gradients_across_tp_domain"
        for parameter in self.parameters():
            setattr(parameter, mark, True)


def _on_device(meta: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The same model built anew, which computes the buffers that no file holds."""
    with device:
        return type(meta)._from_config(meta.config, dtype=dtype)


class _HandBack(torch.autograd.Function):
    """Passes the stream on. Its backward pass gives `deep` the gradient that `copy` has collected.

    Megatron recomputes a layer in a backward pass of its own, which must not enter the tower. So
    the layers add a detached copy, and all of them are done when the gradient arrives here.
    """

    @staticmethod
    def forward(ctx: Any, stream: Tensor, deep: Tensor, copies: list[Tensor]) -> Tensor:
        (ctx.copy,) = copies
        return stream.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.copy.grad, None


def embed_images(tower: TowerModule, stream: Tensor, images: ImageRows) -> Tensor:
    """The embeddings, [tokens, 1, hidden], with the tower's outputs in the images' rows."""
    features = nn.functional.pad(tower(**images.pixels), (0, 0, *images.others))
    for group in images.groups:  # a sum over the ranks, forward and then backward
        features = tensor_parallel.reduce_from_tensor_model_parallel_region(features, group)
        features = tensor_parallel.copy_to_tensor_model_parallel_region(features, group)
    features = features.index_select(1, images.outputs)
    stream = stream.index_copy(0, images.rows, features[0, :, None])
    deep = features[1:]
    images.deep = deep.detach().requires_grad_(deep.requires_grad)
    if len(deep) and deep.requires_grad:
        return _HandBack.apply(stream, deep, [images.deep])
    return stream


def add_deep_outputs(layers: nn.ModuleList, count: int) -> None:
    """Makes each of the first `count` layers add one more output of the tower to the images."""
    for index in range(count):
        layers[index].register_forward_hook(partial(_add_deep, index), with_kwargs=True)


def _add_deep(index: int, _layer: nn.Module, _args: Any, kwargs: Any, output: Any) -> Any:
    images = kwargs["packed_seq_params"].images
    if images is None:
        return output
    stream, context = output
    return stream.index_add(0, images.rows, images.deep[index, :, None]), context
