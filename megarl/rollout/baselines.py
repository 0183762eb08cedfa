"""ReMax's baseline: the reward of one greedy response to each prompt, which is not trained on."""

from collections.abc import Sequence

from megarl.algorithms.advantages import GREEDY_REWARD
from megarl.cluster.world import World
from megarl.data.sample import Sample
from megarl.data.summaries import summarise
from megarl.rollout.order import GREEDY_MEMBER


def with_baselines(held: Sequence[Sample], world: World) -> list[Sample]:
    """The sampled responses, each with its group's greedy reward. All ranks call it."""
    baselines = summarise([sample for sample in held if sample.key.member == GREEDY_MEMBER], world)
    sampled = [sample for sample in held if sample.key.member != GREEDY_MEMBER]
    for sample in sampled:
        baseline = baselines[int(baselines.column("group").searchsorted(sample.key.group))]
        sample.extras[GREEDY_REWARD] = baseline.reward
        sample.left_out |= baseline.left_out
    return sampled
