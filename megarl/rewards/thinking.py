"""A response's thinking, in which a draft is no answer."""


def after_thinking(response: str) -> str:
    """What follows the last `</think>`. Nothing, if the response stops while it is thinking."""
    rest = response.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest
