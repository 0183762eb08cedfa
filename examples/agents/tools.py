"""A tool, and a reward for the last turn. To see a few episodes:

megarl episodes base.yaml rollout.tools=tools.py:multiply
"""

import re


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def ends_with_answer(solution_str: str, ground_truth: str) -> bool:
    """Whether the turn's last number is the answer."""
    numbers = re.findall(r"\d+", solution_str.replace(",", ""))
    return numbers[-1:] == [ground_truth]
