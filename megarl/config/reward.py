"""The settings of scoring."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from megarl.config.functions import is_users
from megarl.config.judge import JUDGE, Judge
from megarl.config.reward_model import REWARD_MODEL, RewardModel
from megarl.config.reward_terms import Choice, Part, map_references, parts_of, read_choice
from megarl.config.sandbox import Sandbox
from megarl.config.section import Amount, Auto, Count, Positive, Section

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # verl's signature
_MOST_AUTO_WORKERS = 32
_JUDGE_RETRIES = 5


class Reward(Section):
    """Which reward scores a row, and the limits that it runs under."""

    function: Choice | None = Field(
        None,
        description="The reward of every row: `file.py:name` or `package.module:name`, with "
        "verl's keywords, or `builtin:NAME`, or a list of them with weights. `null`: by "
        "`data_source`.",
    )
    sources: dict[str, Choice] = Field(
        {}, description="A reward for each `data_source` named here. It wins over `function`."
    )
    format_score: float = Field(
        0.0,
        ge=0,
        le=1,
        description="What the built-in math rewards give a wrong answer in the right format.",
    )
    kwargs: dict[str, Any] = Field({}, description="More keywords for your own functions.")
    extra_info: dict[str, Any] = Field(
        {}, description="Added to each row's, for your own functions."
    )
    episode_text: Literal["last_turn", "whole_response"] = Field(
        "last_turn",
        description="An episode's `solution_str`. `whole_response` is verl's: all that follows "
        "the prompt, tools' replies included.",
    )
    scale: float = Field(1.0, description="Training takes `scale` × score + `shift`.")
    shift: float = Field(0.0, description="Added to each training score, after `scale`.")
    overlong_tokens: int = Field(
        0, ge=0, description="DAPO's penalty grows over this many tokens before the length limit."
    )
    overlong_penalty: Amount = Field(1.0, description="What that penalty takes at the limit.")
    workers: Auto | Count = Field(
        "auto",
        description="Scoring processes for each colocated replica, or in all of a split run, where "
        "a rank has at least one. With `nodes`, on each node that they use.",
    )
    nodes: Literal["local", "all"] | Count = Field(
        "local", description="Score on `all` nodes of the Ray cluster, or on this many."
    )
    calls_in_flight: Count = Field(
        256,
        description="Calls of `async` rewards and of the judge at once, over the whole run. "
        "A pool gets at least one.",
    )
    retries: Auto | NonNegativeInt = Field(
        "auto", description="Further tries of a failed reward. `auto`: 5 for the judge, else 0."
    )
    on_failure: Literal["auto", "zero", "leave_out"] = Field(
        "auto",
        description="A failed reward scores `zero`, or its response is left out of training. "
        "`auto`: `leave_out` for the judge alone.",
    )
    timeout_s: Auto | Positive = Field(
        "auto", description="Time for one call of a reward. `auto`: 5 for math, 600 for the rest."
    )
    memory_gib: Positive = Field(8.0, description="Memory for one scoring process.")
    max_failed_share: float = Field(
        0.1, ge=0, le=1, description="The run stops if more of a step's rewards fail than this."
    )
    sandbox: Sandbox = Field(Sandbox(), description="Where the code reward runs programs.")
    judge: Judge = Field(Judge(), description="The model that `builtin:judge` asks.")
    model: RewardModel = Field(RewardModel(), description="The model of `builtin:reward_model`.")

    @property
    def choices(self) -> list[tuple[str, str]]:
        """Every reward that is named, after its setting's key."""
        settings = {"reward.function": self.function}
        for source, choice in self.sources.items():
            settings[f"reward.sources.{source}"] = choice
        return [
            (key, part.reference)
            for key, choice in settings.items()
            for part in parts_of(choice)
            if part.reference
        ]

    @property
    def references(self) -> list[str]:
        """The users' functions that are named, each once."""
        return list(dict.fromkeys(name for _, name in self.choices if is_users(name)))

    def parts_for(self, source: str) -> list[Part]:
        """The functions that score a source's rows."""
        if self.model.path and not self.choices:
            return [Part(REWARD_MODEL)]
        return parts_of(self.sources.get(source, self.function))

    def with_references(self, change: Callable[[str], str]) -> dict[str, Any]:
        """The values of `function` and `sources`, with each reference changed."""
        sources = {source: map_references(each, change) for source, each in self.sources.items()}
        return {"function": map_references(self.function, change), "sources": sources}

    def retries_of(self, reference: str | None) -> int:
        if self.retries == "auto":
            return _JUDGE_RETRIES if reference == JUDGE else 0
        return self.retries

    def leaves_out_failures(self, reference: str | None) -> bool:
        if self.on_failure == "auto":
            return reference == JUDGE
        return self.on_failure == "leave_out"

    def divided(self, index: int, pools: int, share_workers: bool = False) -> Self:
        """The settings for one of several pools, which share `calls_in_flight`."""
        totals = {"calls_in_flight": self.calls_in_flight}
        if share_workers and self.workers != "auto" and self.nodes == "local":
            totals["workers"] = self.workers
        shares = {name: max(len(range(index, total, pools)), 1) for name, total in totals.items()}
        return self.model_copy(update=shares)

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
        choices = {}
        for source, choice in sources.items():
            if not isinstance(source, str):
                raise ValueError(f"reward.sources: the source {source} must be text. Quote it.")
            if choice not in (None, ""):
                choices[source] = read_choice(choice, f"reward.sources.{source}")
        return choices

    @field_validator("function", mode="before")
    @classmethod
    def _read_function(cls, function: Any) -> Choice | None:
        return None if function is None else read_choice(function, "reward.function")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        named = [reference for _, reference in self.choices]
        if JUDGE in named and not (self.judge.url and self.judge.model):
            raise ValueError(f"{JUDGE} needs reward.judge.url and reward.judge.model. Set them.")
        if self.judge.url and JUDGE not in named:
            raise ValueError(
                f"reward.judge.url is set, and no reward is {JUDGE}. Name it in reward.function "
                "or reward.sources, or set the URL to null."
            )
        if REWARD_MODEL in named and not self.model.path:
            raise ValueError(f"{REWARD_MODEL} needs reward.model.path. Set it.")
        if self.model.path and named and REWARD_MODEL not in named:
            raise ValueError(
                f"reward.model.path is set, and no reward is {REWARD_MODEL}. Name it in "
                "reward.function or reward.sources, or set the path to null."
            )
        has_rules = any(not is_users(name) and name not in (JUDGE, REWARD_MODEL) for name in named)
        only_users = self.function and not has_rules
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
