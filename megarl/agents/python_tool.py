"""`builtin:python`: a tool that runs the model's program in the code reward's sandbox."""

import asyncio
import os
from functools import partial
from typing import Any

from megarl.agents.episode import Episode
from megarl.agents.schemas import bound_arguments, schema_of
from megarl.agents.tools import Tool, ToolFault
from megarl.config.sandbox import Sandbox
from megarl.rewards.sandbox.box import Result, choose, open_box

NAME = "builtin:python"


def python(code: str) -> None:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The whole program.
    """


class PythonTool(Tool):
    """Runs each program in a new sandbox, as many at once as there are cores."""

    def __init__(self, settings: Sandbox, timeout_s: float) -> None:
        schema = schema_of(python)
        function = {key: value for key, value in schema["function"].items() if key != "return"}
        super().__init__(schema | {"function": function})
        self.gate = asyncio.Semaphore(len(os.sched_getaffinity(0)))
        # A program must not run on after its call has timed out.
        seconds = min(settings.timeout_s, timeout_s)
        self._settings = settings.model_copy(update={"timeout_s": seconds})

    async def run(self, arguments: dict[str, Any], episode: Episode) -> str:
        try:
            code = bound_arguments(python, arguments)["code"]
        except TypeError as error:
            raise ToolFault("bad_arguments", f"Error: bad arguments: {error}") from None
        result: Result = await episode.context.user_code.call(partial(self._execute, code))
        output = (result.stdout + result.stderr).decode(errors="replace")
        if result.limit:
            reply = f"{output}Error: the program passed its {result.limit} limit."
            raise ToolFault("tool_timeouts" if result.limit == "time" else "tool_errors", reply)
        if result.status:
            raise ToolFault("tool_errors", output or f"Error: exit status {result.status}.")
        return output or "The program printed nothing."

    def _execute(self, code: str) -> Result:
        isolation, _ = choose(self._settings.kind)
        with open_box(isolation, self._settings) as box:
            return box.run(code)
