"""One row of a prompt file, whichever format it came in."""

from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]
DEFAULT_SOURCE = "default"


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and line, for messages
    # What the prompt has written of the assistant's turn: a template's `<think>`, a prefill.
    opening: str = ""
