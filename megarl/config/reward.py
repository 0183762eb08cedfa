"""The settings of scoring."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from megarl.config.sandbox import Sandbox
from megarl.config.section import Amount, Auto, Count, Positive, Section

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # verl's signature
_MOST_AUTO_WORKERS = 32


class Reward(Section):
    function: str | None = Field(
        None, description="`file.py:name`, with verl's signature. `null`: by `data_source`."
    )
    format_score: float = Field(
        0.0,
        ge=0,
        le=1,
        description="What the built-in math rewards give a wrong answer in the right format.",
    )
    kwargs: dict[str, Any] = Field({}, description="More keywords for `reward.function`.")
    scale: float = Field(1.0, description="Training takes `scale` × score + `shift`.")
    shift: float = Field(0.0, description="Added to each training score, after `scale`.")
    overlong_tokens: int = Field(
        0, ge=0, description="DAPO's penalty grows over this many tokens before the length limit."
    )
    overlong_penalty: Amount = Field(1.0, description="What that penalty takes at the limit.")
    workers: Auto | Count = Field(
        "auto",
        description="Scoring processes for each colocated replica, or in all beside split ones. "
        "With `nodes`, on each node that they use.",
    )
    nodes: Literal["local", "all"] | Count = Field(
        "local", description="Score on `all` nodes of the Ray cluster, or on this many."
    )
    timeout_s: Auto | Positive = Field(
        "auto", description="Time to score one response. `auto`: 5 for math, 600 for the rest."
    )
    memory_gib: Positive = Field(8.0, description="Memory for one scoring process.")
    max_failed_share: float = Field(
        0.1, ge=0, le=1, description="The run stops if more of a step's rewards fail than this."
    )
    sandbox: Sandbox = Field(Sandbox(), description="Where the code reward runs programs.")

    @property
    def shapes(self) -> bool:
        return (self.scale, self.shift, self.overlong_tokens) != (1, 0, 0)

    def workers_on(self, cores: int) -> int:
        """`auto` leaves a core to the pool's caller."""
        spare = min(max(cores - 1, 1), _MOST_AUTO_WORKERS)
        return spare if self.workers == "auto" else self.workers

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.function and self.format_score:
            raise ValueError(
                "reward.format_score applies to the built-in rewards only: "
                "set it to 0, or remove reward.function."
            )
        if self.kwargs and not self.function:
            raise ValueError("reward.kwargs go to reward.function: set that, or remove them.")
        if taken := sorted(self.kwargs.keys() & set(ARGUMENTS)):
            raise ValueError(f"reward.kwargs can't hold {taken[0]}: each row gives it. Rename it.")
        return self
