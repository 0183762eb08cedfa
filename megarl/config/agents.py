"""The settings of episodes, which are part of the section `rollout`."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from megarl.config.section import Count, Files, Positive, Section

ToolFormat = Literal["hermes", "qwen3_coder", "llama3_json", "glm", "harmony"]


class Agents(Section):
    """What takes a prompt through several turns, and its limits."""

    tools: Files = Field(
        [], description="Functions that the model may call, `builtin:python`, or verl's tool files."
    )
    tool_format: Literal["auto", ToolFormat] = Field(
        "auto", description="How the model writes a call. `auto`: as its chat template does."
    )
    tool_timeout_s: Positive = Field(
        60.0, description="Time for one call of a tool. The model is told of a time-out."
    )
    max_tool_reply_chars: Count = Field(
        8000, description="A longer reply of a tool loses its middle."
    )
    environment: str | dict[str, str] | None = Field(
        None,
        description="An environment's class, or a map from the column `environment` to classes.",
    )
    environment_kwargs: dict[str, JsonValue] = Field(
        {}, description="Arguments of the environment's constructor."
    )
    agent: str | None = Field(None, description="A function that runs each episode itself.")
    max_turns: Count | None = Field(
        None, description="Model calls in an episode. `null`: as many as its tokens allow."
    )
    endpoint_host: str = Field(
        "127.0.0.1", description="The address on which an agent's endpoint listens."
    )
    max_request_mib: Count = Field(16, description="The largest request that the endpoint takes.")

    @property
    def has_episodes(self) -> bool:
        """Whether a prompt may get more than one turn."""
        return bool(self.tools or self.environment or self.agent)

    @property
    def brings_rewards(self) -> bool:
        """Whether episodes may earn rewards without a reward function."""
        return bool(self.environment or self.agent)

    @model_validator(mode="after")
    def _one_loop(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError(
                "rollout.agent runs its own loop, so it can't go with rollout.tools or "
                "rollout.environment. Remove those, and use them in the agent."
            )
        if self.environment_kwargs and not self.environment:
            raise ValueError("rollout.environment_kwargs needs rollout.environment.")
        return self
