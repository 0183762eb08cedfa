"""A model's config.json, reduced to the fields that decide its maths."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.models.blocks.block import Block, Cache, Layer
from megarl.models.blocks.delta_net import DeltaHeads
from megarl.models.blocks.experts import Router
from megarl.models.blocks.latent_attention import Latent
from megarl.models.families import family_named, family_of
from megarl.models.rope import Rope
from megarl.models.towers import Tower


@dataclass(frozen=True)
class ModelSpec:
    """A model's sizes and settings, from which its family derives the blocks of each layer.

    Checkpoints store it as JSON. So a new field is plain data, with a default that means
    "as in Llama".
    """

    family: str  # the model_type
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    output_bias: bool  # on attention's output projection
    qk_norm: bool
    rope: Rope
    values: bool = False  # a critic: a value head stands in for the output layer
    window: int | None = None  # the tokens that a sliding layer's query sees, its own included
    sliding_layers: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add to the stream
    attention_scale: float | None = None  # of the scores. None: 1 / sqrt(head_dim)
    logit_divisor: float = 1.0
    rotary_share: float = 1.0  # of a head's channels, from the first, that RoPE turns
    router: Router | None = None  # None: the model has no experts
    expert_layers: tuple[int, ...] = ()  # the others have an MLP of width `ffn`
    expert_ffn: int = 0  # the width of one expert
    shared_ffn: int = 0  # the width of the shared expert, if there is one
    zero_centered_norms: bool = False  # the back end's norms multiply by 1 + their weight
    delta_heads: DeltaHeads | None = None  # None: every layer has attention
    delta_layers: tuple[int, ...] = ()  # those with a gated delta net in attention's place
    sliding_rope: Rope | None = None  # of the sliding layers. None: they have `rope` too
    layers_without_rope: tuple[int, ...] = ()
    rounds_embedding_scale: bool = False  # to the model's precision, before it multiplies
    tower: Tower | None = None  # None: the model can't see images
    latent: Latent | None = None  # with latent attention, `head_dim` is what RoPE turns of a head
    sinks: bool = False  # each head's softmax has one more logit, which has no value
    swiglu_limit: float | None = None  # of the experts' gates and up projections

    def as_critic(self) -> "ModelSpec":
        return replace(self, tied=False, values=True)

    @cached_property
    def blind(self) -> "ModelSpec":
        """The language model alone, for counting."""
        return replace(self, tower=None) if self.tower else self

    def up_to(self, tokens: int) -> "ModelSpec":
        """The same model for sequences of at most `tokens`: a window that holds them is dropped."""
        if self.window is not None and self.window >= tokens and self.sliding_rope is None:
            return replace(self, window=None, sliding_layers=())
        return self

    @cached_property
    def windows(self) -> list[int | None]:
        """Each layer's window, or None for full attention."""
        return [self.window if i in self.sliding_layers else None for i in range(self.layers)]

    @cached_property
    def layer_blocks(self) -> list[Layer]:
        family = family_named(self.family)
        return [family.layer(self, index) for index in range(self.layers)]

    @cached_property
    def block_counts(self) -> Counter[Block]:
        """How often each block occurs in the model."""
        return Counter(block for layer in self.layer_blocks for block in layer)

    def stage_expert_layers(self, layout: Layout, stage: int) -> list[int]:
        """The layers with experts on one pipeline stage."""
        chunks = layout.layer_ranges(self.layers)[stage :: layout.pp]
        return [layer for chunk in chunks for layer in chunk if layer in self.expert_layers]

    def total(self, measure: Callable[[Block], float]) -> float:
        """The sum of `measure` over the blocks of all layers."""
        return sum(count * measure(block) for block, count in self.block_counts.items())

    def flops(self, tokens: int, scored: int) -> float:
        """Of a forward pass over one sequence, with the head on `scored` of its tokens."""
        outputs = 1 if self.values else self.vocab
        head = 2 * self.hidden * outputs * scored
        return float(self.total(lambda block: block.flops(tokens)) + head)

    def caches(self, engine_tp: int) -> Counter[Cache]:
        """How many layers keep each kind of KV cache."""
        counts: Counter[Cache] = Counter()
        for block, count in self.block_counts.items():
            cache = block.cache(engine_tp)
            if cache is not None:
                counts[cache] += count
        return counts

    def engine_config(self) -> dict[str, Any]:
        """The config.json from which transformers builds this model."""
        return family_named(self.family).engine_config(self)

    def vllm_config(self) -> dict[str, Any]:
        """The config.json from which vLLM builds this model."""
        family = family_named(self.family)
        for name, differs in family.ignored_by_vllm(self).items():
            if differs:
                raise InputError(
                    f"vLLM ignores {name} in the config.json of a {self.family} model, and so "
                    "would sample from another model than this. Use rollout.engine=embedded."
                )
        return family.vllm_config(self)


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read ({error}). Copy or download it again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object. Copy or download it again.")
    return values


def read_spec(folder: Path, max_tokens: int) -> ModelSpec:
    """The model in `folder`, which must be one that we compute exactly up to `max_tokens`."""
    path = folder / "config.json"
    config = read_json(path)
    try:
        return family_of(config).read(config, max_tokens)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} has a malformed field ({error}). Correct it.") from None
