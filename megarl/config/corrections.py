"""The settings that correct for the gap between the trainer's log-probs and the engine's."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from megarl.config.section import Amount, Positive, Section

Limit = float | list[float]
Criterion = Literal[
    "token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3", "seq_max_k2", "seq_max_k3",
]  # fmt: skip


def _checked_limits(limits: dict[str, Limit]) -> dict[str, Limit]:
    for name, limit in limits.items():
        if not name.endswith("k1"):
            if isinstance(limit, list) or not limit > 0:
                raise ValueError(f"algorithm.rejection.{name} must be one number above 0.")
        elif isinstance(limit, list):
            if len(limit) != 2 or not 0 < limit[0] <= limit[1]:
                raise ValueError(f"algorithm.rejection.{name} must be [low, high], both above 0.")
        elif not limit >= 1:
            raise ValueError(f"algorithm.rejection.{name} bounds a ratio, so it must be 1 or more.")
    return limits


Rejection = Annotated[dict[Criterion, Limit], AfterValidator(_checked_limits)]


class Importance(Section):
    level: Literal["none", "token", "sequence"] = Field(
        "none",
        description="Weigh the policy loss by old over engine probability. With staleness or "
        "`rollout.fp8`, the default is `token`.",
    )
    cap: Positive | None = Field(2.0, description="The largest weight. `null`: no limit.")
    above_cap: Literal["clamp", "drop"] = Field(
        "clamp", description="A larger weight becomes `cap`, or 0."
    )
    floor: Amount = Field(0.0, description="A smaller weight becomes 0.")
    normalize: bool = Field(False, description="Divide the weights by their mean in the update.")
