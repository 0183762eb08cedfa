"""The second reward of cheerful.yaml."""


def brevity(finish: str) -> float:
    """1 for a response that ended by itself, before the length limit."""
    return float(finish == "stop")
