"""From a reward function's score to what training sees."""

from megarl.config.reward import Reward


def shaped(score: float, tokens: int, limit: int, settings: Reward) -> float:
    """DAPO's penalty grows from 0 over the last `overlong_tokens` before the limit."""
    reward = settings.scale * score + settings.shift
    if span := settings.overlong_tokens:
        reward -= max(tokens - (limit - span), 0) / span * settings.overlong_penalty
    return reward
