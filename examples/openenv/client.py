"""An environment that plays on an OpenEnv server. Start server.py, and then:

megarl episodes openenv.yaml
"""

import re
from typing import Any

from openenv.core.generic_client import GenericEnvClient


class Remote:
    """Turns the model's text into the server's actions, and its observations into text."""

    def __init__(self, url: str) -> None:
        self.client = GenericEnvClient(base_url=url)

    async def reset(self, row: dict[str, Any]) -> str:
        await self.client.connect()
        result = await self.client.reset(seed=row["seed"])
        return result.observation["text"]

    async def step(self, text: str) -> tuple[str, float | None, bool]:
        digits = re.findall(r"\d", text)
        if not digits:
            return "Answer with a digit.", 0.0, False
        result = await self.client.step({"number": int(digits[-1])})
        return result.observation["text"], result.reward, result.done

    async def close(self) -> None:
        await self.client.close()
