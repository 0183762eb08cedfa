"""vLLM's FlashAttention back end, with megarl's kernel for steps in which all requests decode.

`rollout.vllm.attention_backend=CUSTOM` selects it.
"""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadataBuilder,
)

from megarl.kernels.decode_triton import attend


class _Impl(FlashAttentionImpl):
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        if metadata is None or metadata.max_query_len > 1 or kv_cache.dtype != query.dtype:
            return super().forward(layer, query, key, value, kv_cache, metadata, output, **options)
        attend(query, kv_cache, metadata.block_table, metadata.seq_lens, self.scale, output)
        return output


class _Builder(FlashAttentionMetadataBuilder):
    # A graph captured with the kernel for decoding must never be replayed on a prompt.
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        decodes = common_attn_metadata.max_query_len == 1  # and needs no FlashAttention schedule
        return super().build(common_prefix_len, common_attn_metadata, fast_build=decodes)


class Backend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder
