"""One score from those of a response's several functions."""

from collections.abc import Sequence
from dataclasses import replace

from megarl.config.reward import Reward
from megarl.config.reward_terms import Part
from megarl.rewards.score import Score


def combine(parts: Sequence[Part], scores: Sequence[Score], settings: Reward) -> Score:
    """The weighted sum of the parts' scores. A function that abstains adds nothing.

    The response is left out if all abstain, or if one has a failure that leaves it out.
    """
    is_lost = any(
        score.is_broken and settings.leaves_out_failures(part.reference)
        for part, score in zip(parts, scores, strict=True)
    )
    if not parts[0].name:
        return replace(scores[0], left_out=True) if is_lost else scores[0]

    value = 0.0
    extras: dict[str, float] = {}
    invalid: list[str] = []
    for part, score in zip(parts, scores, strict=True):
        if score.left_out:
            continue
        value += part.weight * score.value
        numbers = score.extras if score.is_broken else {"score": score.value, **score.extras}
        extras |= {f"{part.name}/{name}": number for name, number in numbers.items()}
        invalid += [f"{part.name}/{name}" for name in score.invalid]
        if "acc" in score.extras:  # validation's core figure
            extras.setdefault("acc", score.extras["acc"])

    worst = max(scores, key=lambda score: (score.is_broken, score.status != "ok"))
    left_out = is_lost or all(score.left_out for score in scores)
    return replace(worst, value=value, extras=extras, invalid=tuple(invalid), left_out=left_out)
