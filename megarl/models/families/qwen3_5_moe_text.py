"""The language model of Qwen3.5 with experts, in a folder of its own."""

from megarl.models.families.qwen3_5_text import Qwen35Text
from megarl.models.families.qwen3_next import Qwen3Next
from megarl.models.family import Json
from megarl.models.spec import ModelSpec
from megarl.models.stacked import unstacked_experts
from megarl.models.stored import StoredWeights


class Qwen35MoeText(Qwen35Text, Qwen3Next):
    """Qwen3-Next with Qwen3.5's files. Every layer has experts, whose weights sum to 1."""

    architecture = "Qwen3_5MoeForCausalLM"
    whole_model = ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
    text_model = ("qwen3_5_moe_text", architecture)
    interleaved = False
    usual_count = 256
    defaults = Qwen3Next.defaults | {"num_experts_per_tok": 8}

    def parse(self, config: Json) -> ModelSpec:
        unread = {  # by transformers, in this family
            "intermediate_size": config["moe_intermediate_size"],
            "mlp_only_layers": [],
            "decoder_sparse_step": 1,
            "norm_topk_prob": True,
        }
        return super().parse(config | unread)

    def unpacked(self, spec: ModelSpec, tensors: StoredWeights) -> StoredWeights:
        """The releases stack a layer's experts, and transformers saves them one by one."""
        return unstacked_experts(tensors)

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {}


FAMILY = Qwen35MoeText()
