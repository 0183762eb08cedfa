"""One row of a prompt file, whichever format it came in."""

import hashlib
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

    def digest(self) -> int:
        """64 bits of what the row says, wherever it lies. Checkpoints hold it: keep it stable."""
        content = (self.prompt, self.data_source, self.ground_truth, self.extra_info)
        digest = hashlib.blake2b(ascii(content).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)
