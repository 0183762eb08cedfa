"""Qwen3-Next."""

from megarl.models.families.qwen2_moe import Qwen2Moe
from megarl.models.hybrid import Hybrid
from megarl.models.spec import ModelSpec


class Qwen3Next(Hybrid, Qwen2Moe):
    """Delta nets and gated attention, with Qwen2's experts and gated shared expert."""

    architecture = "Qwen3NextForCausalLM"
    interleaved = True
    usual_count = 512
    unimplemented = (*Hybrid.unimplemented, "qkv_bias")
    defaults = Hybrid.defaults | {
        "num_key_value_heads": 2,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "qkv_bias": False,
    }

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {"tie_word_embeddings": spec.tied}


FAMILY = Qwen3Next()
