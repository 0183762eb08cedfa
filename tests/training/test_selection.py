"""What a response without a reward is left out of."""

import math

import numpy as np
import pytest

from megarl.config.algorithm import Algorithm, DynamicSampling
from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.monitor.validation import validation_metrics
from megarl.rollout.dynamic import GroupFilter
from megarl.rollout.ledger import COUNTS, PART, Ledger, Progress, new_groups
from megarl.training.selection import trained


def summaries(*groups):
    """Each group is its rewards, with None for a response that is left out."""
    return [
        Summary(Key(group, member), 1, 1, "stop", reward or 0, {}, b"", 0, left_out=reward is None)
        for group, rewards in enumerate(groups)
        for member, reward in enumerate(rewards)
    ]


BATCH = summaries([1, None, 1], [None, 1, None], [1], [None, 0, 1], [None, None])


@pytest.mark.parametrize(("name", "lone"), [("grpo", set()), ("ppo", {(1, 1)})])
def test_a_last_member_trains_only_if_its_baseline_is_not_the_groups(name, lone):
    keys = {summary.key for summary in trained(Summaries.of(BATCH), Algorithm(name=name))}
    assert keys == {(0, 0), (0, 2), (2, 0), (3, 1), (3, 2)} | lone


def test_validation_goes_by_the_responses_that_have_a_reward():
    batch = summaries([1, None, 0, 0], [None, 1, None, None], [None] * 4)
    metrics = validation_metrics(Summaries.of(batch), 4)
    assert metrics["val-core/unnamed/reward/mean@4"] == pytest.approx((1 / 3 + 1) / 2)
    assert metrics["val-core/unnamed/reward/pass@2"] == pytest.approx(2 / 3)
    assert math.isnan(metrics["val-core/unnamed/reward/pass@4"])
    nothing = validation_metrics(Summaries.of(batch[-4:]), 4)
    assert math.isnan(nothing["val-core/unnamed/reward/mean@4"])


def test_a_group_is_informative_if_its_rewarded_samples_differ_across_ranks():
    ledger = Ledger()
    ledger.add(new_groups([0, 1, 2], 2, 9))
    ledger.add(new_groups([3], 1, 9))

    def scored(*rewards):
        parts = [
            (group, 1, 0, 0, 0, math.inf, -math.inf) if x is None else (group, 1, 1, 0, x, x, x)
            for group, x in rewards
        ]
        return ledger.record(Progress(np.empty(0, COUNTS), np.array(parts, PART), []))

    assert not len(scored((0, 1), (1, 1)))
    done = scored((0, 0), (1, None), (2, 1), (2, 1), (3, 0))
    group_filter = GroupFilter(DynamicSampling(metric="score"), 4)
    assert group_filter.select(done).tolist() == [True, False, False, True]
    assert group_filter.end_step().mean_reward == pytest.approx(4 / 6)
