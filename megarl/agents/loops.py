"""The agents: megarl's loop over tools and an environment, and the call of a user's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from megarl.agents.blocking import uses_blocking_client
from megarl.agents.conversation import Ask, LimitReached
from megarl.agents.environments import Environment, as_reward, numbers_in
from megarl.agents.episode import Episode
from megarl.agents.schemas import name_of
from megarl.agents.tools import Tool, answer_calls, by_name
from megarl.data.image import for_users
from megarl.data.row import Messages, Row, Tools
from megarl.data.values import decoded, is_empty
from megarl.errors import InputError, did_you_mean

_AGENT_RETURNS = ' An agent returns one, or a dict with "score", or None for the configured reward.'


class EnvironmentClass(NamedTuple):
    """What builds an episode's environment."""

    kind: type[Environment]
    factory: Callable[..., Any]
    kwargs: dict[str, Any]


@dataclass
class OwnAgent:
    """A user's function, which runs the episode itself."""

    function: Callable[..., Any]
    notes: list[str] = field(default_factory=list)

    def check_row(self, row: Row) -> None:
        """Any row will do."""

    @cached_property
    def _blocks(self) -> bool:
        return uses_blocking_client(self.function)

    async def __call__(self, episode: Episode) -> None:
        episode.messages = for_users(episode.messages)
        play = partial(self.function, episode)
        result = await episode.context.user_code.call(play, blocks=self._blocks)
        outcome = episode.outcome
        if isinstance(result, dict) and "score" in result:
            outcome.extras.update(numbers_in(result))
            outcome.extras.pop("score", None)
            result = result["score"]
        if result is not None:
            outcome.reward = as_reward(result, _AGENT_RETURNS)
            outcome.reward_is_final = True


@dataclass
class BuiltinAgent:
    """Answers a turn's tool calls, and gives a turn without any to the environment."""

    tools: dict[str, Tool]
    environments: EnvironmentClass | dict[str, EnvironmentClass] | None
    notes: list[str] = field(default_factory=list)  # for the user, at start-up

    def check_row(self, row: Row) -> None:
        """Refuses a row that names a tool or an environment that the run lacks."""
        self._tools_of(row)
        self._environment_of(row)

    def schemas(self, row: Row) -> Tools | None:
        """What the model is shown of a row's tools, without those of its environment."""
        return _schemas(row.tools, self._tools_of(row))

    async def __call__(self, episode: Episode) -> None:
        row = episode.prompt.row
        tools = self._tools_of(row)
        chosen = self._environment_of(row)
        if chosen is None:
            await _play(episode, episode.messages, tools, None)
            return
        environment = chosen.kind(chosen.factory, chosen.kwargs, episode)
        try:
            messages = await environment.start()
            await _play(episode, messages, [*tools, *environment.tools()], environment)
            await environment.finish()
        finally:
            await environment.close()

    def _tools_of(self, row: Row) -> list[Tool]:
        if not self.tools or row.columns.get("agent_name") == "single_turn_agent":
            return []
        names = row.columns.get("tool_selection")
        if names is None or (is_empty(names) and names != []):
            names = row.extra_info.get("tool_selection")
        if names is None:
            names = [name_of(schema) for schema in row.tools] if row.tools else list(self.tools)
        names = decoded(names)
        names = names if isinstance(names, list) else [names]
        return [_choose(self.tools, name, row, "tools") for name in dict.fromkeys(map(str, names))]

    def _environment_of(self, row: Row) -> EnvironmentClass | None:
        if not isinstance(self.environments, dict):
            return self.environments
        for column in ("environment", "env_class"):
            if not is_empty(row.columns.get(column)):
                return _choose(self.environments, str(row.columns[column]), row, "environment")
        if self.tools or "environment" in row.columns:
            return None
        raise InputError(
            f'{row.where} has no "environment". Give it one of {", ".join(self.environments)}, '
            "or null for none."
        )


def _choose(known: dict[str, Any], name: str, row: Row, key: str) -> Any:
    if name not in known:
        raise InputError(
            f"{row.where} names {name}, and rollout.{key} has only {', '.join(known)}."
            + did_you_mean(name, known)
        )
    return known[name]


async def _play(
    episode: Episode, messages: Messages, tools: list[Tool], environment: Environment | None
) -> None:
    """Takes turns until nothing answers one, or a limit is reached."""
    outcome = episode.outcome
    conversation = episode.conversation
    named = by_name(tools)
    schemas = _schemas(episode.row_tools, tools)
    if tools:
        outcome.extra_info.update(tool_rewards=[], turn_scores=[])  # as verl's rewards expect
    try:
        while True:
            reply = await conversation.turn(Ask(messages, schemas, answers_malformed=bool(tools)))
            is_last = outcome.ending == "tokens" or not conversation.has_turns_left
            if reply.calls and tools:
                new = [] if is_last else await answer_calls(episode, named, reply)
            elif environment is not None:
                new, done = await environment.step(reply.text)
                if done:
                    return
            else:
                return
            if outcome.ending == "tokens":
                return
            messages = [*outcome.messages, *new]
    except LimitReached:
        return  # the outcome's ending names the limit
    finally:
        outcome.extra_info["num_turns"] = outcome.num_turns


def _schemas(of_row: Tools | None, tools: list[Tool]) -> Tools | None:
    """What the model is shown. A row's own schema of a tool wins."""
    if not tools:
        return of_row
    own = {name_of(schema): schema for schema in of_row or []}
    return [own.get(tool.name, tool.schema) for tool in tools]
