"""What a response without a reward is left out of."""

import math

import pytest

from megarl.config.algorithm import Algorithm
from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.monitor.validation import validation_metrics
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
    metrics = validation_metrics([("a", summary) for summary in batch], 4)
    assert metrics["val-core/a/reward/mean@4"] == pytest.approx((1 / 3 + 1) / 2)
    assert metrics["val-core/a/reward/pass@2"] == pytest.approx(2 / 3)
    assert math.isnan(metrics["val-core/a/reward/pass@4"])
    nothing = validation_metrics([("a", summary) for summary in batch[-4:]], 4)
    assert math.isnan(nothing["val-core/a/reward/mean@4"])
