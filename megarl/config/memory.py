"""The settings that trade memory for speed."""

from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from megarl.config.section import Auto, Count, Positive, Section

Part = Literal["gradients", "optimizer", "actor", "reference", "critic", "teacher", "reward_model"]
OFFLOADABLE: tuple[str, ...] = get_args(Part)


class Memory(Section):
    """What trades speed for memory. None of it changes the maths."""

    tokens_per_microbatch: Auto | Count = Field(
        "auto", description="Prompt and response tokens in a pack. A longer sample goes alone."
    )
    recompute: Literal["auto", "none", "selective", "full"] = Field(
        "auto",
        description="What the backward pass computes again: `selective` the MLP and a delta rule, "
        "`full` the layer.",
    )
    offload: Literal["auto", "none"] | list[Part] = Field(
        "auto",
        description="What leaves the GPU while it isn't needed: `none`, or a list of `gradients`, "
        "`optimizer`, `actor`, `reference`, `critic`, `teacher` and `reward_model`.",
    )
    optimizer_step: Literal["auto", "gpu", "host"] = Field(
        "auto", description="Where an offloaded optimizer computes. `host` offloads it."
    )
    engine_sleep: Auto | bool = Field(
        "auto",
        description="Free vLLM's weights and KV cache while the actor trains. "
        "Engines on GPUs of their own never sleep.",
    )
    kv_cache_gib: Auto | Positive = Field("auto", description="vLLM's KV cache on each GPU.")
    gpu_fraction: float = Field(
        0.94, gt=0, le=1, description="The share of a GPU's free memory that the plan may fill."
    )
    bucket_mib: Positive = Field(256.0, description="Weights reach the engine in such buckets.")
    check: bool = Field(True, description="Refuse a run that the plan says can't fit.")

    @property
    def offloaded(self) -> frozenset[str]:
        """The parts that these settings offload. `auto` counts as none."""
        parts = set(self.offload) if isinstance(self.offload, list) else set()
        if self.optimizer_step == "host":
            parts.add("optimizer")
        return frozenset(parts)

    @field_validator("offload", mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        """Reads `true`, `all`, `false`, and one part without a list around it."""
        if value is True or value == "all":
            return list(OFFLOADABLE)
        if value is False:
            return "none"
        if value in OFFLOADABLE:
            return [value]
        return value
