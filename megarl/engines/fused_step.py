"""A dense model's forward pass for one new token of each row, on megarl's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.kernels.decode_attention_triton import Parts, attend, cut
from megarl.kernels.decode_heads_triton import split_heads
from megarl.kernels.decode_rows_triton import activate, add_and_norm, as_rows
from megarl.kernels.decode_torch import Heads, Projection, Rows, Stream
from megarl.kernels.decode_triton import add_to_stream, attention_inputs, gated
from megarl.models.rotary import Rotary
from megarl.models.spec import ModelSpec

FEW_ROWS = 16  # each program of a fused product reads all rows. With more, cuBLAS is faster

Fp8Product = Callable[[Rows, Any], Tensor]
"""Multiplies quantised rows by one of the model's linear layers."""


class Cache(NamedTuple):
    """The KV cache in one pass."""

    layers: Sequence[Tensor]  # each as in `Heads`, like the next
    slots: Tensor
    table: Tensor  # as in `decode_torch.attend`, like the next
    lengths: Tensor


class FusedStep:
    """Runs a model that has vLLM's Llama modules. It keeps no weight, and reads each in place."""

    def __init__(
        self,
        spec: ModelSpec,
        max_tokens: int,
        device: torch.device,
        fp8_product: Fp8Product | None = None,
    ) -> None:
        self._spec = spec
        self._fp8_product = fp8_product
        # The trainer's, in float32. vLLM's own table is rounded to bfloat16.
        self._cos_sin = torch.cat(Rotary(spec, device)(torch.arange(max_tokens, device=device)), 1)

    def __call__(self, model: Any, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The hidden states that go to the head."""
        parts = cut(cache.table, cache.lengths, self._spec.kv_heads, self._spec.head_dim)
        cos_sin = self._cos_sin.index_select(0, positions)
        embedded = model.embed_tokens.weight.index_select(0, ids)
        heads = [
            Heads(cos_sin, stored, cache.slots, *self._head_norms(layer.self_attn))
            for layer, stored in zip(model.layers, cache.layers, strict=True)
        ]
        if len(ids) <= FEW_ROWS and not self._fp8_product:
            return self._with_fused_products(model, embedded, heads, parts)
        return self._with_library_products(model, embedded, heads, parts)

    def _head_norms(self, attention: Any) -> tuple[Tensor, ...]:
        return (attention.q_norm.weight, attention.k_norm.weight) if self._spec.qk_norm else ()

    def _with_fused_products(
        self, model: Any, embedded: Tensor, heads: Sequence[Heads], parts: Parts
    ) -> Tensor:
        """Four products a layer, which include everything but attention."""
        stream = Stream.of(embedded)
        for layer, own in zip(model.layers, heads, strict=True):
            qkv = self._projection(layer.self_attn.qkv_proj, layer.input_layernorm)
            attended = attend(attention_inputs(stream, qkv, own), own.cache, parts).flatten(1)
            stream = add_to_stream(stream, attended, self._projection(layer.self_attn.o_proj))
            gate_up = self._projection(layer.mlp.gate_up_proj, layer.post_attention_layernorm)
            down = self._projection(layer.mlp.down_proj)
            stream = add_to_stream(stream, gated(stream, gate_up), down)
        norm = model.norm.weight
        return torch.rms_norm(stream.values, norm.shape, norm, self._spec.norm_eps)

    def _projection(self, linear: Any, norm: Any = None) -> Projection:
        norm_weight = None if norm is None else norm.weight
        return Projection(linear.weight, linear.bias, norm_weight, self._spec.norm_eps)

    def _with_library_products(
        self, model: Any, stream: Tensor, heads: Sequence[Heads], parts: Parts
    ) -> Tensor:
        eps = self._spec.norm_eps
        fp8 = self._fp8_product is not None
        product = self._fp8_product or _product
        branch = torch.zeros_like(stream)
        for layer, own in zip(model.layers, heads, strict=True):
            stream, x = add_and_norm(stream, branch, layer.input_layernorm.weight, eps, fp8)
            queries = split_heads(product(x, layer.self_attn.qkv_proj), own, eps)
            attended = attend(queries, own.cache, parts).flatten(1)
            branch = product(as_rows(attended, fp8), layer.self_attn.o_proj)
            norm = layer.post_attention_layernorm.weight
            stream, x = add_and_norm(stream, branch, norm, eps, fp8)
            activation = activate(product(x, layer.mlp.gate_up_proj), fp8)
            branch = product(activation, layer.mlp.down_proj)
        _, hidden = add_and_norm(stream, branch, model.norm.weight, eps, fp8=False)
        return hidden.values


def _product(x: Rows, linear: Any) -> Tensor:
    return torch.nn.functional.linear(x.values, linear.weight, linear.bias)
