"""A response's thinking, in which a draft is no answer."""

import re

OPENING = re.compile(r"<think(?:ing)?>")
CLOSING = re.compile(r"</think(?:ing)?>")


def after_thinking(response: str) -> str:
    """What follows the last `</think>`. Nothing, if the response stops while it is thinking."""
    rest = CLOSING.split(response)[-1]
    return "" if OPENING.search(rest) else rest
