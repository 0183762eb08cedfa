"""The environment of the recipe `tiny_agent`: a task that takes two turns, in a few digits."""

from typing import Any

_BOXES = "0123"
_NUMBERS = "456789"


class Lookup:
    """Is the number in a box even or odd? The prompt names the box, and hides its number.

    A turn that starts with the box's digit opens it, and the reply is its number. Any other turn
    is the answer. Opening the box earns half of the reward, and then the right word the rest.
    """

    def reset(self, row: dict[str, Any]) -> str:
        # The same for all episodes of a row, so that a group differs only in what the model does.
        box, number = divmod(int(row["prompt"]), len(_NUMBERS))
        self._box = _BOXES[box % len(_BOXES)]
        self._number = _NUMBERS[number]
        self._is_open = False
        return self._box

    def step(self, text: str) -> tuple[str, float, bool]:
        if text.startswith(self._box) and not self._is_open:
            self._is_open = True
            return self._number, 0.5, False
        answer = "odd" if int(self._number) % 2 else "even"
        return "", 0.5 * (self._is_open and text.startswith(answer)), True
