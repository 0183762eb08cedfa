"""Vision towers without torch: their settings, their tensors and their costs.

The modules are transformers' own. A tower is whole on every rank of the first pipeline stage, and
the table gives its tensors the names that transformers has for them in memory.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from megarl.errors import InputError
from megarl.models.entry import Entry, Shape, replicated

Json = dict[str, Any]
Shapes = dict[str, Shape]
TOWER = "tower."  # begins its parameters' names, in the place of `model.`


@dataclass(frozen=True)
class Tower:
    """What turns an image into embeddings for its tokens."""

    vision: Json = field(hash=False)  # its vision_config, with no field left out
    outer: Json = field(hash=False)  # what else config.json says about images
    outputs: int  # the language model's width
    # For each of RoPE's frequencies, whether it follows time (0), row (1) or column (2).
    axes: tuple[int, ...] = ()

    # transformers' package and class. With Pillow, every node gets the same pixels.
    processor: ClassVar[str]
    defaults: ClassVar[Json]  # of `vision`
    outer_defaults: ClassVar[Json]

    @classmethod
    def read(cls, config: Json, outputs: int, axes: tuple[int, ...] = ()) -> "Tower":
        given = config["vision_config"]
        vision = {name: given.get(name, usual) for name, usual in cls.defaults.items()}
        outer = {name: config.get(name, usual) for name, usual in cls.outer_defaults.items()}
        return cls(vision, outer, outputs, axes)

    @property
    def image_token(self) -> int:
        return int(self.outer["image_token_id"])

    @property
    def deep_layers(self) -> int:
        """How many of the language model's first layers are followed by more of its outputs."""
        return len(self.vision.get("deepstack_visual_indexes", ()))

    @property
    def patches_per_token(self) -> int:
        raise NotImplementedError

    @property
    def processor_settings(self) -> Json:
        """Those that its shape decides."""
        raise NotImplementedError

    @property
    def tile_tokens(self) -> int:
        """The tokens of one tile, if it cuts images into tiles."""
        return 0

    @property
    def block_peak(self) -> int:
        """An estimate of the numbers that one of its blocks needs, for each token of an image."""
        widths = 8 * self.vision["hidden_size"] + 3 * self.vision["intermediate_size"]
        return int(self.patches_per_token * widths)

    @property
    def kept(self) -> int:
        """The numbers that it keeps for each such token, if it is trained: each block's input."""
        depth = self.vision.get("depth") or self.vision["num_hidden_layers"]
        return int(self.patches_per_token * depth * self.vision["hidden_size"])

    def shapes(self) -> Shapes:
        """Of its tensors, named from below `model.`."""
        raise NotImplementedError

    def entries(self) -> list[Entry]:
        shapes = self.shapes()
        return [replicated(TOWER + name, f"model.{name}", shapes[name]) for name in shapes]

    @cached_property
    def tensors(self) -> frozenset[str]:
        """Their names in the table."""
        return frozenset(f"model.{name}" for name in self.shapes())

    @cached_property
    def parameters(self) -> int:
        """In its matrices, as a block counts them."""
        return sum(math.prod(shape) for shape in self.shapes().values() if len(shape) > 1)


class QwenTower(Tower):
    """A transformer over an image's patches, each square of which becomes one token."""

    processor = "qwen2_vl.Qwen2VLImageProcessorPil"
    outer_defaults: ClassVar[Json] = {
        "image_token_id": 151655,
        "video_token_id": 151656,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
    }
    defaults: ClassVar[Json] = {
        "num_heads": 16,
        "in_channels": 3,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
    }

    @property
    def patches_per_token(self) -> int:
        return int(self.vision["spatial_merge_size"]) ** 2

    @property
    def processor_settings(self) -> Json:
        return {
            "patch_size": self.vision["patch_size"],
            "merge_size": self.vision["spatial_merge_size"],
            "temporal_patch_size": self.vision["temporal_patch_size"],
        }

    def _patch_shape(self) -> Shape:
        names = ("hidden_size", "in_channels", "temporal_patch_size", "patch_size", "patch_size")
        return tuple(self.vision[name] for name in names)


class Qwen25Tower(QwenTower):
    """Qwen2.5-VL's: RMS norms, gated MLPs, and attention in windows."""

    defaults = QwenTower.defaults | {
        "depth": 32,
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "patch_size": 14,
        "tokens_per_second": 4,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    def shapes(self) -> Shapes:
        hidden = self.vision["hidden_size"]
        ffn = self.vision["intermediate_size"]
        merged = hidden * self.patches_per_token
        shapes = {"patch_embed.proj.weight": self._patch_shape()}
        for index in range(self.vision["depth"]):
            block = {"norm1.weight": (hidden,), "norm2.weight": (hidden,)}
            shapes |= _under(
                f"blocks.{index}.",
                block
                | _biased("attn.qkv", 3 * hidden, hidden)
                | _biased("attn.proj", hidden, hidden)
                | _biased("mlp.gate_proj", ffn, hidden)
                | _biased("mlp.up_proj", ffn, hidden)
                | _biased("mlp.down_proj", hidden, ffn),
            )
        shapes["merger.ln_q.weight"] = (hidden,)
        shapes |= _biased("merger.mlp.0", merged, merged)
        shapes |= _biased("merger.mlp.2", self.outputs, merged)
        return _under("visual.", shapes)


class Qwen3Tower(QwenTower):
    """Qwen3-VL's: layer norms, learned positions, and further outputs from some of its blocks."""

    defaults = QwenTower.defaults | {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }

    def shapes(self) -> Shapes:
        hidden = self.vision["hidden_size"]
        ffn = self.vision["intermediate_size"]
        shapes = _biased("patch_embed.proj", *self._patch_shape())
        shapes["pos_embed.weight"] = (self.vision["num_position_embeddings"], hidden)
        for index in range(self.vision["depth"]):
            shapes |= _under(
                f"blocks.{index}.",
                _biased("norm1", hidden)
                | _biased("norm2", hidden)
                | _biased("attn.qkv", 3 * hidden, hidden)
                | _biased("attn.proj", hidden, hidden)
                | _biased("mlp.linear_fc1", ffn, hidden)
                | _biased("mlp.linear_fc2", hidden, ffn),
            )
        merged = hidden * self.patches_per_token
        merger = _biased("linear_fc1", merged, merged) | _biased("linear_fc2", self.outputs, merged)
        shapes |= _under("merger.", _biased("norm", hidden) | merger)
        for index in range(self.deep_layers):
            shapes |= _under(f"deepstack_merger_list.{index}.", _biased("norm", merged) | merger)
        return _under("visual.", shapes)


class Qwen35Tower(Qwen3Tower):
    """Qwen3.5's: Qwen3-VL's without the further outputs."""

    outer_defaults: ClassVar[Json] = {
        "image_token_id": 248056,
        "video_token_id": 248057,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
    }

    @classmethod
    def read(cls, config: Json, outputs: int, axes: tuple[int, ...] = ()) -> Tower:
        vision = config["vision_config"] | {"deepstack_visual_indexes": []}
        return super().read(config | {"vision_config": vision}, outputs, axes)


class Idefics3Tower(Tower):
    """SigLIP over square tiles, and a projection of each square of patches to one token."""

    processor = "idefics3.Idefics3ImageProcessorPil"
    outer_defaults: ClassVar[Json] = {"image_token_id": 128257, "scale_factor": 2}
    defaults: ClassVar[Json] = {
        "num_hidden_layers": 12,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 224,
        "patch_size": 32,
        "layer_norm_eps": 1e-6,
    }

    @property
    def patches_per_token(self) -> int:
        return int(self.outer["scale_factor"]) ** 2

    @property
    def processor_settings(self) -> Json:
        return {"max_image_size": {"longest_edge": self.vision["image_size"]}, "do_pad": True}

    @property
    def tile_tokens(self) -> int:
        side = int(self.vision["image_size"] // self.vision["patch_size"])
        return side**2 // self.patches_per_token

    def shapes(self) -> Shapes:
        hidden = self.vision["hidden_size"]
        ffn = self.vision["intermediate_size"]
        patch = self.vision["patch_size"]
        patches = self.tile_tokens * self.patches_per_token
        channels = self.vision["num_channels"]
        shapes = _biased("embeddings.patch_embedding", hidden, channels, patch, patch)
        shapes["embeddings.position_embedding.weight"] = (patches, hidden)
        for index in range(self.vision["num_hidden_layers"]):
            layer = _biased("layer_norm1", hidden) | _biased("layer_norm2", hidden)
            for name in ("q", "k", "v", "out"):
                layer |= _biased(f"self_attn.{name}_proj", hidden, hidden)
            layer |= _biased("mlp.fc1", ffn, hidden) | _biased("mlp.fc2", hidden, ffn)
            shapes |= _under(f"encoder.layers.{index}.", layer)
        shapes = _under("vision_model.", shapes | _biased("post_layernorm", hidden))
        merged = hidden * self.patches_per_token
        return shapes | {"connector.modality_projection.proj.weight": (self.outputs, merged)}


class SmolVlmTower(Idefics3Tower):
    """SmolVLM2's, which differs only in its classes' names."""

    processor = "smolvlm.SmolVLMImageProcessorPil"


def check_sees_alike(tower: Tower | None, actor: Tower | None) -> None:
    """Refuses a critic or a teacher that can't read the tokens and pixels of the actor's images."""

    def reading(each: Tower | None) -> object:
        return each and (each.image_token, each.processor_settings, each.tile_tokens)

    if reading(tower) != reading(actor):
        raise InputError(
            "it doesn't see images as model.path does, and the rows have some. Use a model of the "
            "same family."
        )


def _biased(module: str, rows: int, *rest: int) -> Shapes:
    """The tensors of a linear layer, a convolution or a layer norm."""
    return {f"{module}.weight": (rows, *rest), f"{module}.bias": (rows,)}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}
