"""IBM's Granite with experts."""

from megarl.models.blocks.experts import ExpertNames
from megarl.models.families.granite import Granite
from megarl.models.mixture import Mixture
from megarl.models.spec import ModelSpec


class GraniteMoe(Mixture, Granite):
    """Granite's multipliers, and files with one tensor for all of a layer's experts."""

    architecture = "GraniteMoeForCausalLM"
    names = ExpertNames(
        router="block_sparse_moe.router.layer.weight",
        gate="block_sparse_moe.input_linear.weight",
        up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    )
    count_fields = ("num_local_experts",)
    usual_count = 8
    width_field = "intermediate_size"
    defaults = Granite.defaults | {"num_experts_per_tok": 2}

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {
            "attention_bias": spec.qkv_bias,
            "head_dim": spec.heads * spec.head_dim != spec.hidden,
        }


FAMILY = GraniteMoe()
