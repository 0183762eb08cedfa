"""A dense model's forward pass for one new token of each row, on megarl's own kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from megarl.kernels.decode_attention_triton import attend, cut
from megarl.kernels.decode_heads_triton import split_heads
from megarl.kernels.decode_products_triton import gated, project
from megarl.kernels.decode_rows_triton import activate, add_and_norm, as_rows
from megarl.kernels.decode_torch import Heads, Linear, Rows
from megarl.models.rotary import Rotary
from megarl.models.spec import ModelSpec

FEW_ROWS = 64  # with more, cuBLAS's products are as fast, unless they are in FP8


class Cache(NamedTuple):
    """The KV cache in one pass."""

    layers: Sequence[Tensor]  # each as in `Heads`, like the next
    slots: Tensor
    table: Tensor  # as in `decode_torch.attend`, like the next
    lengths: Tensor


class FusedStep:
    """Runs a model that has vLLM's Llama modules. It keeps no weight, and reads each in place."""

    def __init__(
        self, spec: ModelSpec, max_tokens: int, device: torch.device, fp8: bool = False
    ) -> None:
        self._spec = spec
        self._fp8 = fp8
        # The trainer's, in float32. vLLM's own table is rounded to bfloat16.
        self._cos_sin = torch.cat(Rotary(spec, device)(torch.arange(max_tokens, device=device)), 1)

    def __call__(self, model: Any, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The hidden states that go to the head."""
        eps = self._spec.norm_eps
        fp8 = self._fp8
        parts = cut(cache.table, cache.lengths, self._spec.kv_heads, self._spec.head_dim)
        cos_sin = self._cos_sin.index_select(0, positions)
        stream = model.embed_tokens.weight.index_select(0, ids)
        branch = stream.new_zeros(1, *stream.shape)
        for layer, stored in zip(model.layers, cache.layers, strict=True):
            attention = layer.self_attn
            heads = Heads(cos_sin, stored, cache.slots, *self._head_norms(attention))
            stream, x = add_and_norm(stream, branch, layer.input_layernorm.weight, eps, fp8)
            queries = split_heads(self._project(x, attention.qkv_proj), heads, eps)
            attended = attend(queries, stored, parts).flatten(1)
            branch = self._project(as_rows(attended, fp8), attention.o_proj)

            norm = layer.post_attention_layernorm.weight
            stream, x = add_and_norm(stream, branch, norm, eps, fp8)
            activation = self._gated(x, layer.mlp.gate_up_proj, stream.dtype)
            branch = self._project(as_rows(activation, fp8), layer.mlp.down_proj)
        _, hidden = add_and_norm(stream, branch, model.norm.weight, eps, fp8=False)
        return hidden.values

    def _head_norms(self, attention: Any) -> tuple[Tensor, ...]:
        return (attention.q_norm.weight, attention.k_norm.weight) if self._spec.qk_norm else ()

    def _project(self, x: Rows, module: Any) -> Tensor:
        if self._takes_cublas(x):
            return linear(x.values, module.weight, module.bias)[None]
        return project(x, self._linear(module))

    def _gated(self, x: Rows, module: Any, dtype: torch.dtype) -> Tensor:
        if self._takes_cublas(x):
            return activate(linear(x.values, module.weight))
        return gated(x, self._linear(module), dtype)

    def _takes_cublas(self, x: Rows) -> bool:
        return len(x.values) > FEW_ROWS and not self._fp8

    def _linear(self, module: Any) -> Linear:
        if self._fp8:  # vLLM keeps these transposed
            return Linear(module.weight.T, module.weight_scale, module.bias)
        return Linear(module.weight, None, module.bias)
