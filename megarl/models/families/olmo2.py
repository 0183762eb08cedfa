"""OLMo 2."""

from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.alternating import settings_by_kind
from megarl.models.blocks.block import Layer
from megarl.models.blocks.norms import ProjectionNorms
from megarl.models.blocks.residual import NormedResidual
from megarl.models.families import UNIMPLEMENTED
from megarl.models.family import FULL, Family, Json
from megarl.models.spec import ModelSpec


class Olmo(Family):
    """What OLMo 2 and 3 share: a norm after each branch, and none before it."""

    defaults: ClassVar[Json] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    unimplemented = (*UNIMPLEMENTED, "attention_bias")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if spec.heads * spec.head_dim != spec.hidden:
            raise InputError(f"head_dim={spec.head_dim} must be hidden_size over the heads.")
        return replace(spec, qk_norm=True)

    def layer(self, spec: ModelSpec, index: int) -> Layer:
        return (
            self.attention(spec, index),
            ProjectionNorms(spec.heads, spec.kv_heads, spec.head_dim),
            NormedResidual("attention", "post_attention_layernorm", spec.hidden),
            self.mlp(spec, index),
            NormedResidual("mlp", "post_feedforward_layernorm", spec.hidden),
        )


class Olmo2(Olmo):
    """No layer slides."""

    architecture = "Olmo2ForCausalLM"

    def vllm_config(self, spec: ModelSpec) -> Json:
        """An OLMo 3 with full layers alone, since vLLM has a class of its own only for that."""
        config = super().vllm_config(spec)
        by_kind = settings_by_kind(spec)
        by_kind["rope_parameters"][FULL] = config["rope_parameters"]
        olmo3 = {"model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"]}
        return config | by_kind | olmo3


FAMILY = Olmo2()
