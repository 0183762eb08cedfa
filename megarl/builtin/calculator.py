"""The tool of the recipe `calculator`, and the chats of its warm start."""

import json

from megarl.data.row import Messages


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


def question(a: int, b: int) -> str:
    return f"Multiply {a} by {b}."


def replies(a: int, b: int, with_tool: bool) -> Messages:
    """What follows the question, as an episode has it. SmolLM2's template can't write a call."""
    answer = {"role": "assistant", "content": f"The product is {a * b}."}
    if not with_tool:
        return [answer]
    call = json.dumps({"name": "multiply", "arguments": {"a": a, "b": b}})
    return [
        {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"},
        {"role": "tool", "content": str(a * b)},
        answer,
    ]
