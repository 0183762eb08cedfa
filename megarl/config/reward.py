"""The settings of scoring."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from megarl.config.functions import is_users
from megarl.config.sandbox import Sandbox
from megarl.config.section import Amount, Auto, Count, Positive, Section

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # verl's signature
_MOST_AUTO_WORKERS = 32


class Reward(Section):
    """Which reward scores a row, and the limits that it runs under."""

    function: str | None = Field(
        None,
        description="The reward of every row: `file.py:name` or `package.module:name`, with "
        "verl's keywords, or `builtin:NAME`. `null`: by `data_source`.",
    )
    sources: dict[str, str] = Field(
        {}, description="A reward for each `data_source` named here. It wins over `function`."
    )
    format_score: float = Field(
        0.0,
        ge=0,
        le=1,
        description="What the built-in math rewards give a wrong answer in the right format.",
    )
    kwargs: dict[str, Any] = Field({}, description="More keywords for your own functions.")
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
    def choices(self) -> dict[str, str]:
        """Every reward that is named, under its setting's key."""
        choices = {"reward.function": self.function} if self.function else {}
        for source, reference in self.sources.items():
            choices[f"reward.sources.{source}"] = reference
        return choices

    @property
    def references(self) -> list[str]:
        """The users' functions that are named, each once."""
        return list(dict.fromkeys(filter(is_users, self.choices.values())))

    def reference_for(self, source: str) -> str | None:
        """The reward that is named for a source. None leaves it its own built-in one."""
        return self.sources.get(source, self.function or None)

    @property
    def shapes(self) -> bool:
        return (self.scale, self.shift, self.overlong_tokens) != (1, 0, 0)

    def workers_on(self, cores: int) -> int:
        """`auto` leaves a core to the pool's caller."""
        spare = min(max(cores - 1, 1), _MOST_AUTO_WORKERS)
        return spare if self.workers == "auto" else self.workers

    @field_validator("sources", mode="before")
    @classmethod
    def _drop_unset(cls, sources: Any) -> Any:
        """`null` takes back what an extended recipe has set."""
        if sources is None:
            return {}
        if not isinstance(sources, dict):
            raise ValueError("reward.sources must be like {my/source: builtin:math}.")
        for source, reference in sources.items():
            if not isinstance(source, str):
                raise ValueError(f"reward.sources: the source {source} must be text. Quote it.")
            if not isinstance(reference, str | None):
                raise ValueError(
                    f"reward.sources.{source} is {reference!r}, but must be builtin:NAME or "
                    "file.py:name, with no space after the colon."
                )
        return {source: reference for source, reference in sources.items() if reference}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        only_users = self.function and all(map(is_users, self.choices.values()))
        if only_users and self.format_score:
            raise ValueError(
                "reward.format_score applies to the built-in rewards only: "
                "set it to 0, or remove reward.function."
            )
        if self.kwargs and not self.references:
            raise ValueError(
                "reward.kwargs go to your own reward.function: set that, or remove them."
            )
        for name in ARGUMENTS:
            if name in self.kwargs:
                raise ValueError(f"reward.kwargs can't hold {name}: each row gives it. Rename it.")
        return self
