"""What the families with experts have in common."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from megarl.errors import InputError
from megarl.models.blocks.block import Block
from megarl.models.blocks.experts import ROW_ALIGNMENT, ExpertNames, Experts, Router
from megarl.models.families import EXPERT_COUNTS, refuse_fields
from megarl.models.family import Family, Json
from megarl.models.spec import ModelSpec


class Mixture(Family):
    """A family in which some layers, or all, have experts in the place of the MLP."""

    names: ClassVar[ExpertNames] = ExpertNames()
    # The field that counts the experts, and then any others that transformers takes for it.
    count_fields: ClassVar[tuple[str, ...]] = ("num_experts", "num_local_experts")
    usual_count: ClassVar[int]
    # The field with an expert's width.
    width_field: ClassVar[str] = "moe_intermediate_size"

    def check(self, config: Json) -> None:
        super().check({name: value for name, value in config.items() if name not in EXPERT_COUNTS})
        refuse_fields(config, ["router_jitter_noise"])

    def parse(self, config: Json) -> ModelSpec:
        spec = super().parse(config)
        layers = tuple(self.expert_layers(config, spec.layers))
        if not layers:
            raise InputError("no layer has experts. Use the model_type of the dense family.")
        router = self.router(config)
        if not 1 <= router.top_k <= router.experts:
            raise InputError(
                f"num_experts_per_tok={router.top_k} must be from 1 to the "
                f"{router.experts} experts."
            )
        for name in ("hidden_size", self.width_field):
            if config[name] < 1 or config[name] % ROW_ALIGNMENT:
                raise InputError(
                    f"{name}={config[name]} is not implemented: experts need a positive multiple "
                    f"of {ROW_ALIGNMENT}."
                )
        width = int(config[self.width_field])
        return replace(spec, router=router, expert_layers=layers, expert_ffn=width)

    def expert_layers(self, config: Json, layers: int) -> Iterable[int]:
        """The indices of the layers that have experts."""
        return range(layers)

    def router(self, config: Json) -> Router:
        """Softmax scores, and weights that sum to 1."""
        return Router(self._count(config), int(config["num_experts_per_tok"]), normalized=True)

    def _count(self, config: Json) -> int:
        given = {name: config[name] for name in self.count_fields if config.get(name) is not None}
        if len(set(given.values())) > 1:
            fields = " and ".join(f"{name}={count}" for name, count in given.items())
            raise InputError(f"{fields} both count the experts. Remove the wrong one.")
        return int(next(iter(given.values()), self.usual_count))

    def mlp(self, spec: ModelSpec, index: int) -> Block:
        if index not in spec.expert_layers:
            return super().mlp(spec, index)
        return Experts(spec.hidden, spec.expert_ffn, router_of(spec), spec.shared_ffn, self.names)

    def engine_config(self, spec: ModelSpec) -> Json:
        router = router_of(spec)
        return super().engine_config(spec) | {
            self.count_fields[0]: router.experts,
            "num_experts_per_tok": router.top_k,
            self.width_field: spec.expert_ffn,
        }


def router_of(spec: ModelSpec) -> Router:
    assert spec.router is not None, f"a {spec.family} model has no experts"
    return spec.router
