"""Which of a step's samples it trains on."""

import numpy as np

from megarl.config.algorithm import GROUP_ADVANTAGES, Algorithm
from megarl.data.summaries import Summaries


def trained(summaries: Summaries, algorithm: Algorithm) -> Summaries:
    """All but the samples that have no reward, and those that this leaves without a baseline."""
    if algorithm.distills:  # which needs no reward
        return summaries.only(~(summaries.column("left_out") & summaries.column("failed")))
    kept = ~summaries.column("left_out")
    if algorithm.advantage_name in GROUP_ADVANTAGES and not kept.all():
        # As a group of one, the last member would get its whole reward as its advantage.
        groups = summaries.group_places
        has_one_left = (np.bincount(groups, kept) == 1) & (np.bincount(groups) > 1)
        kept &= ~has_one_left[groups]
    return summaries.only(kept)
