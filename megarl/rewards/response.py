"""A response and its context, as a reward worker gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from megarl.data.image import without_images
from megarl.data.row import Messages, Row
from megarl.rewards.score import Score, Status

if TYPE_CHECKING:  # workers stay free of NumPy
    from megarl.data.sample import Finish


@dataclass(frozen=True)
class Response:
    """All that a reward may ask about one response, or about one episode."""

    row: Row
    text: str  # the `solution_str`. Of an episode, the last assistant turn
    ids: Sequence[int] = ()  # all that follows the prompt
    finish: "Finish | None" = None
    # The prompt's messages, the system's included, and then all that followed them.
    # None: the row's prompt, and `text` as the assistant's reply.
    messages: Messages | None = None
    prompt_messages: int = 0  # how many of `messages` are the prompt's

    @property
    def row_prompt(self) -> str | Messages:
        prompt = self.row.prompt
        return prompt if isinstance(prompt, str) else without_images(prompt)

    @property
    def conversation(self) -> Messages:
        """All the messages."""
        if self.messages is not None:
            return without_images(self.messages)
        prompt = self.row_prompt
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return [*prompt, {"role": "assistant", "content": self.text}]

    @property
    def prompt(self) -> Messages:
        """The messages before the model's first turn."""
        return self.conversation[: self._prompt_end]

    @property
    def completion(self) -> Messages:
        """The messages from the model's first turn on."""
        return self.conversation[self._prompt_end :]

    @property
    def _prompt_end(self) -> int:
        return -1 if self.messages is None else self.prompt_messages


class Task(NamedTuple):
    """One call of one reward function."""

    reference: str | None  # None: the built-in reward of the row's source
    responses: Sequence[Response]  # one, or a group for a function that takes lists
    is_async: bool = False

    @property
    def row(self) -> Row:
        """The row that messages name."""
        return self.responses[0].row

    def failures(self, status: Status, reason: str) -> list[Score]:
        """The scores of all its responses, when the call has failed."""
        return [Score.failure(status, response.row, reason) for response in self.responses]


class Exchange(NamedTuple):
    """Async tasks to start, by number. It is answered with the scores of any that have ended."""

    tasks: dict[int, Task]
