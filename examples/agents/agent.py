"""An agent that knows only OpenAI's client. After `pip install openai`, to see a few episodes:

megarl episodes base.yaml rollout.agent=agent.py:agent
"""

from typing import Any

from openai import AsyncOpenAI


async def answer_and_check(client: AsyncOpenAI, messages: list[Any]) -> None:
    """An existing agent. It would run against any OpenAI-style server."""
    draft = await client.chat.completions.create(model="any", messages=messages, max_tokens=48)
    check = {"role": "user", "content": "Check that, and end with the number."}
    messages = [*messages, draft.choices[0].message, check]
    await client.chat.completions.create(model="any", messages=messages, max_tokens=48)


async def agent(episode: Any) -> None:
    """It returns no reward, so `reward.function` scores its last turn."""
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        await answer_and_check(client, episode.messages)
