"""From a reward function's score to what training sees."""

from megarl.config.reward import Reward


def shaped(score: float, tokens: int, limit: int, settings: Reward) -> float:
    """The reward of a response of `tokens` tokens: its score, scaled, less the length penalty.

    The penalty is DAPO's, which grows from 0 over the last `overlong_tokens` before the limit.
    """
    reward = settings.scale * score + settings.shift
    span = settings.overlong_tokens
    if span:
        reward -= max(tokens - (limit - span), 0) / span * settings.overlong_penalty
    return reward
