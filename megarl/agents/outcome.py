"""What an episode leaves behind."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from megarl.agents.generation import Line
from megarl.data.row import Messages

# Why an episode ended: of itself, at one of its three limits, or by an exception.
Ending = Literal["done", "turns", "tokens", "time", "error"]
Event = Literal[
    "turns",  # model calls
    "observations",  # rounds of tool replies or of an environment's messages
    "tool_calls",  # all of them, with the five kinds below
    "unknown_tools",
    "bad_arguments",
    "tool_errors",
    "tool_timeouts",
    "cut_replies",
    "malformed_calls",  # turns whose calls can't be parsed
    "overridden_settings",  # requests whose sampling settings were replaced by the run's
    "refused_requests",
    "dropped_requests",  # their client left before the reply
    "close_errors",  # an environment's `close` raised or hung
]


@dataclass
class Outcome:
    """An episode's tokens, conversation, reward and counts. It fills as the episode runs."""

    lines: list[Line] = field(default_factory=list)  # none, if it ended before its first turn
    messages: Messages = field(default_factory=list)  # the conversation of the last turn
    prompt_messages: int = 0  # how many of those came before their line's first turn
    texts: list[str] = field(default_factory=list)  # each turn's text, as a reward would see it
    # An environment's sum, to which `reward.function` adds if it is set, or what an agent
    # returned. None: the configured reward alone.
    reward: float | None = None
    reward_is_final: bool = False  # an agent returned it, so no reward function is called
    extras: dict[str, float] = field(default_factory=dict)  # other numbers, for the metrics
    extra_info: dict[str, Any] = field(default_factory=dict)  # for the reward, beside the row's
    ending: Ending = "done"
    error: str = ""  # the traceback, if the ending is "error"
    counts: Counter[Event] = field(default_factory=Counter)
    generate_seconds: float = 0.0
    wait_seconds: float = 0.0  # for tools and the environment. Calls side by side count once
    tool_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def num_turns(self) -> int:
        """As verl counts them: the prompt, each model call and each round of replies."""
        return 1 + self.counts["turns"] + self.counts["observations"]
