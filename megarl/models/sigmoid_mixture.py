"""The mixture of experts that DeepSeek-V3 introduced, and that GLM-4.5 has too."""

from collections.abc import Iterable
from dataclasses import replace

from megarl.errors import InputError
from megarl.models.blocks.experts import Router
from megarl.models.family import Json
from megarl.models.mixture import Mixture, router_of
from megarl.models.spec import ModelSpec


class SigmoidMixture(Mixture):
    """Sigmoid scores with groups and a frozen bias, a shared expert, and dense first layers."""

    count_fields = ("n_routed_experts", "num_local_experts")

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        if config["n_shared_experts"] < 1:
            raise InputError(f"n_shared_experts={config['n_shared_experts']} is not implemented.")
        return replace(spec, shared_ffn=spec.expert_ffn * int(config["n_shared_experts"]))

    def expert_layers(self, config: Json, layers: int) -> Iterable[int]:
        return range(max(config["first_k_dense_replace"], 0), layers)

    def router(self, config: Json) -> Router:
        router = replace(
            super().router(config),
            normalized=bool(config["norm_topk_prob"]),
            scores="sigmoid",
            scale=float(config["routed_scaling_factor"]),
            groups=int(config["n_group"]),
            top_groups=int(config["topk_group"]),
        )
        group_size, spare = divmod(router.experts, router.groups)
        if spare or group_size < 2:
            raise InputError(
                f"n_group={router.groups} must split the {router.experts} experts into equal "
                "groups of two or more."
            )
        if router.top_groups > router.groups or router.top_groups * group_size < router.top_k:
            raise InputError(
                f"topk_group={router.top_groups} must be at most n_group, and leave "
                f"{router.top_k} experts to choose."
            )
        return router

    def is_carried(self, spec: ModelSpec, tensor: str) -> bool:
        """The files end with a layer for multi-token prediction, which transformers skips too."""
        return tensor.startswith(f"model.layers.{spec.layers}.")

    def engine_config(self, spec: ModelSpec) -> Json:
        router = router_of(spec)
        return super().engine_config(spec) | {
            "first_k_dense_replace": spec.expert_layers[0],
            "n_shared_experts": spec.shared_ffn // spec.expert_ffn,
            "norm_topk_prob": router.normalized,
            "routed_scaling_factor": router.scale,
            "n_group": router.groups,
            "topk_group": router.top_groups,
        }

    def ignored_by_vllm(self, spec: ModelSpec) -> dict[str, bool]:
        return {"tie_word_embeddings": spec.tied}
