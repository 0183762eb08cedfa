"""ReMax's baseline: the reward of one greedy response to each prompt, which is not trained on."""

from collections.abc import Sequence

from megarl.algorithms.advantages import GREEDY_REWARD
from megarl.cluster.world import World
from megarl.data.sample import Sample
from megarl.rollout.order import GREEDY_MEMBER


def with_baselines(held: Sequence[Sample], world: World) -> list[Sample]:
    """The sampled responses, each with its group's greedy reward. All ranks call it."""
    own = {
        sample.key.group: (sample.reward, sample.left_out)
        for sample in held
        if sample.key.member == GREEDY_MEMBER
    }
    baselines = {group: found for part in world.gather(own) for group, found in part.items()}
    sampled = [sample for sample in held if sample.key.member != GREEDY_MEMBER]
    for sample in sampled:
        reward, is_missing = baselines[sample.key.group]
        sample.extras[GREEDY_REWARD] = reward
        sample.left_out |= is_missing
    return sampled
