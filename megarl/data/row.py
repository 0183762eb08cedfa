"""One row of a prompt file, whichever format it came in."""

import zlib
from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]]
DEFAULT_SOURCE = "default"
SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True)  # a frozen one takes four times as long to make, for each of a million
class Row:
    """A prompt, what else the chat template gets with it, and what its reward needs."""

    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and line, for messages
    # What the prompt has written of the assistant's turn: a template's `<think>`, a prefill.
    opening: str = ""
    system: str = ""  # from a field of its own; a system message stays among the messages
    tools: Tools | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    unused_fields: tuple[str, ...] = ()  # those that look as if the model should see them
    response: dict[str, Any] | None = None  # the assistant's last message, in a supervised run
    # Every field of its record, as the file has it, for users' own functions.
    columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def digest(self) -> int:
        """A checksum of what the row says. Checkpoints hold it, so it must stay stable."""
        # A repr of every text would slow the reading of a large file.
        if isinstance(self.prompt, str):
            content = self.prompt
        else:
            content = ""
            for message in self.prompt:
                content += f"{message['role']}\0{message['content']}\0"
                if len(message) > 2:
                    content += str(message)
        content += f"\0{self.data_source}\0{self.ground_truth}\0{self.extra_info or ''}"
        if self.system or self.tools or self.template_kwargs:
            content += f"\0{self.system}\0{self.tools}\0{self.template_kwargs}"
        if self.response:
            content += f"\0{self.response}"
        return zlib.crc32(content.encode("utf-8", "surrogatepass"))
