"""What the families have in common whose sliding layers have a RoPE of their own."""

from dataclasses import replace

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.family import FULL, SLIDING, Family, Json, with_window
from megarl.models.rope import Rope
from megarl.models.spec import ModelSpec


class Alternating(Family):
    """Runs of sliding layers, each followed by a full layer. Only full layers scale their RoPE."""

    def parse(self, config: Json) -> ModelSpec:
        by_kind = config.get("rope_parameters") or {}
        if by_kind.keys() - {FULL, SLIDING}:
            raise InputError(f"rope_parameters must have the sections {FULL} and {SLIDING} alone.")
        spec = super().parse(config | {"rope_parameters": by_kind.get(FULL)})
        # It counts the positions after any scaling.
        positions = min(int(config["max_position_embeddings"]), spec.rope.max_positions)
        sliding = Rope.from_config(
            {"rope_parameters": by_kind.get(SLIDING)}, positions, self.sliding_theta(config)
        )
        if sliding.kind != "default":
            raise InputError(f"RoPE of type {sliding.kind} on sliding layers is not implemented.")
        spec = replace(spec, rope=replace(spec.rope, max_positions=positions), sliding_rope=sliding)
        period = self.period(config)
        spec = with_window(spec, config, [i for i in range(spec.layers) if (i + 1) % period])
        if not spec.window:
            raise InputError("a model in which no layer has a sliding_window is not implemented.")
        return spec

    def period(self, config: Json) -> int:
        """The layers of a run, with its full layer, unless `layer_types` names them."""
        raise NotImplementedError

    def sliding_theta(self, config: Json) -> float:
        """For a config.json from before `rope_parameters`."""
        return self.usual_theta

    def attention(self, spec: ModelSpec, index: int) -> Attention:
        attention = super().attention(spec, index)
        return replace(attention, rope="sliding") if attention.window else attention

    def engine_config(self, spec: ModelSpec) -> Json:
        return super().engine_config(spec) | settings_by_kind(spec)


def settings_by_kind(spec: ModelSpec) -> Json:
    """The fields of config.json that give each layer its kind, and each kind its RoPE."""
    sliding = spec.sliding_rope or Rope("default", spec.rope.theta, spec.rope.max_positions)
    return {
        "layer_types": [SLIDING if window else FULL for window in spec.windows],
        "rope_parameters": {FULL: spec.rope.parameters(), SLIDING: sliding.parameters()},
    }
