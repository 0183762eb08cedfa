"""An environment that gives hints, at a price. To see a few episodes:

megarl episodes base.yaml rollout.environment=environment.py:Hints data.system_prompt=null
"""

import re
from typing import Any


class Hints:
    """Tells the model whether its number is too high or too low. `reward.function` pays the win."""

    def __init__(self, price: float = 0.1) -> None:
        self.price = price

    def reset(self, row: dict[str, Any]) -> None:
        self.answer = int(row["answer"])

    def step(self, text: str) -> tuple[str, float, bool]:
        numbers = re.findall(r"\d+", text.replace(",", ""))
        if not numbers:
            return "Answer with a number.", -self.price, False
        guess = int(numbers[-1])
        if guess == self.answer:
            return "Right.", 0.0, True
        return "Too high." if guess > self.answer else "Too low.", -self.price, False
