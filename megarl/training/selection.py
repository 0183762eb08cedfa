"""Which of a step's samples it trains on."""

from collections import defaultdict
from collections.abc import Sequence

from megarl.config.algorithm import GROUP_ADVANTAGES, Algorithm
from megarl.data.sample import Key, Summary


def trained_keys(summaries: Sequence[Summary], algorithm: Algorithm) -> set[Key]:
    """All but the samples that have no reward, and those that this leaves without a baseline."""
    if algorithm.distills:  # which needs no reward
        return {each.key for each in summaries if not (each.left_out and each.failed)}
    rewarded: dict[int, set[Key]] = defaultdict(set)
    for summary in summaries:
        if not summary.left_out:
            rewarded[summary.key.group].add(summary.key)
    if algorithm.advantage_name in GROUP_ADVANTAGES:
        # As a group of one, the last member would get its whole reward as its advantage.
        for group in {summary.key.group for summary in summaries if summary.left_out}:
            if len(rewarded[group]) == 1:
                del rewarded[group]
    return set().union(*rewarded.values())
