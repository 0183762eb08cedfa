"""A dense model's forward pass for few rows, in four fused products a layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.kernels.decode_torch import Heads, Projection, Stream
from megarl.kernels.decode_triton import add_to_stream, attention_inputs, gated
from megarl.models.rotary import Rotary
from megarl.models.spec import ModelSpec

MAX_ROWS = 32  # every program reads all rows, which then outweigh its part of the weight


class Attention(NamedTuple):
    """One layer's attention in one pass."""

    cache: Tensor  # as in `Heads`, like the next
    slots: Tensor
    attend: Callable[[Tensor], Tensor]  # takes the queries, once the cache has the new keys


class FusedStep:
    """Runs a model that has vLLM's Llama modules. It keeps no weight, and reads each in place."""

    def __init__(self, spec: ModelSpec, max_tokens: int, device: torch.device) -> None:
        self._spec = spec
        # The trainer's, in float32. vLLM's own table is rounded to bfloat16.
        self._cos_sin = torch.cat(Rotary(spec, device)(torch.arange(max_tokens, device=device)), 1)

    def __call__(
        self, model: Any, ids: Tensor, positions: Tensor, attentions: Sequence[Attention]
    ) -> Tensor:
        """The hidden states that go to the head."""
        cos_sin = self._cos_sin.index_select(0, positions)
        stream = Stream.of(model.embed_tokens.weight.index_select(0, ids))
        for layer, attention in zip(model.layers, attentions, strict=True):
            stream = self._attention(layer, stream, cos_sin, attention)
            gate_up = self._projection(layer.mlp.gate_up_proj, layer.post_attention_layernorm)
            down = self._projection(layer.mlp.down_proj)
            stream = add_to_stream(stream, gated(stream, gate_up), down)
        norm = model.norm.weight
        return torch.rms_norm(stream.values, norm.shape, norm, self._spec.norm_eps)

    def _attention(
        self, layer: Any, stream: Stream, cos_sin: Tensor, attention: Attention
    ) -> Stream:
        block = layer.self_attn
        norms = (block.q_norm.weight, block.k_norm.weight) if self._spec.qk_norm else (None, None)
        heads = Heads(cos_sin, attention.cache, attention.slots, *norms)
        qkv = self._projection(block.qkv_proj, layer.input_layernorm)
        attended = attention.attend(attention_inputs(stream, qkv, heads))
        return add_to_stream(stream, attended.flatten(1), self._projection(block.o_proj))

    def _projection(self, linear: Any, norm: Any = None) -> Projection:
        norm_weight = None if norm is None else norm.weight
        return Projection(linear.weight, linear.bias, norm_weight, self._spec.norm_eps)
