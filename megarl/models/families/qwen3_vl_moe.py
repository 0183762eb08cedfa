"""Qwen3-VL with experts."""

from megarl.errors import InputError
from megarl.models.families.qwen3_moe import Qwen3Moe
from megarl.models.families.qwen3_vl import Qwen3Vision
from megarl.models.family import Json
from megarl.models.spec import ModelSpec
from megarl.models.stacked import unstacked_experts
from megarl.models.stored import StoredWeights


class Qwen3VlMoe(Qwen3Vision, Qwen3Moe):
    """Qwen3's mixture, whose weights always sum to 1. Its files stack and transpose the experts."""

    architecture = "Qwen3VLMoeForConditionalGeneration"
    text_type = "qwen3_vl_moe_text"
    exports_stacks = True
    usual_count = 60
    defaults = Qwen3Moe.defaults | {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    }

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config | {"norm_topk_prob": True})
        if spec.hidden in (spec.expert_ffn, 2 * spec.expert_ffn):
            raise InputError(
                f"moe_intermediate_size={spec.expert_ffn} is not implemented with this "
                "hidden_size: a square stack of experts doesn't show whether it is transposed."
            )
        return spec

    def unpacked(self, spec: ModelSpec, tensors: StoredWeights) -> StoredWeights:
        return unstacked_experts(tensors, spec.hidden)


FAMILY = Qwen3VlMoe()
