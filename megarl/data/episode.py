"""What a sample carries when it is an episode of several turns."""

from dataclasses import dataclass
from typing import Any

from megarl.data.row import Messages

FAILURES = ("time", "error")  # the endings after which an episode is neither scored nor trained on


@dataclass(frozen=True)
class Course:
    """How an episode went, in numbers. Every rank learns it."""

    ending: str  # as `Outcome.ending`
    error: str  # what went wrong, if it failed
    num_turns: int  # as verl counts them
    counts: dict[str, int]
    generate_seconds: float
    wait_seconds: float  # for tools and the environment
    tool_seconds: dict[str, float]

    @property
    def failed(self) -> bool:
        return self.ending in FAILURES


@dataclass(frozen=True)
class Transcript:
    """What an episode said and earned, for its reward and for people."""

    messages: Messages
    prompt_messages: int  # how many of them came before the model's first turn
    texts: list[str]  # of the model's turns
    reward: float | None  # from the environment or the agent
    reward_is_final: bool  # no reward function adds to it
    extras: dict[str, float]
    extra_info: dict[str, Any]  # for the reward function, beside the row's
