"""Writes chats for sft.yaml and prompts for grpo.yaml into the working directory."""

import json
import random
from pathlib import Path

random.seed(0)


def chat() -> dict:
    """Two turns. Only the assistant's messages are trained."""
    a, b, c = random.sample(range(30), 3)
    messages = [
        {"role": "user", "content": f"Add {a} and {b}."},
        {"role": "assistant", "content": str(a + b)},
        {"role": "user", "content": f"Now add {c}."},
        {"role": "assistant", "content": str(a + b + c)},
    ]
    return {"messages": messages}


def prompt() -> dict:
    """The source `add` has a built-in reward, for a reply that ends with the answer."""
    a, b = random.sample(range(30, 300), 2)
    return {"prompt": f"Add {a} and {b}.", "answer": str(a + b), "data_source": "add"}


def write(name: str, rows: list[dict]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


write("chats.jsonl", [chat() for _ in range(64)])
write("held_out.jsonl", [chat() for _ in range(16)])
write("prompts.jsonl", [prompt() for _ in range(32)])
