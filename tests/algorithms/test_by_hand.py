import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.advantages import grpo
from megarl.algorithms.losses import ppo, token_weights
from megarl.algorithms.schedules import lr_factor


def test_grpo_with_interleaved_groups_and_a_group_of_one():
    advantages = grpo([1, 7, 0, 0, 0.25, 9, 0], [5, 2, 5, 5, 8, 2, 5])
    half = math.sqrt(0.5)
    assert advantages == pytest.approx([1.5, -half, -0.5, -0.5, 0.25, half, -0.5], abs=1e-5)


@given(st.floats(-1e6, 1e6) | st.just(0.35), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, size):
    assert not grpo([reward] * size, [3] * size).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1.0, -1.0),
        (0.5, -2, 1.6, 0),
        (1.5, -2, 3.0, 3.0),
        (math.exp(100), 2, -2.56, 0),
    ],
)
def test_ppo(ratio, advantage, loss, slope):
    logprob = torch.tensor(math.log(ratio), requires_grad=True)
    value, clipped = ppo(logprob, torch.tensor(0.0), torch.tensor(advantage), 0.2, 0.28)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, slope))
    assert clipped == (slope == 0)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("token_mean", 1.75), ("seq_mean_token_mean", 2.5), ("seq_mean_token_sum", 3.5)],
)
def test_aggregation(mode, expected):
    """One response of a token with loss 4, and one of three tokens with loss 1 each."""
    assert np.dot(token_weights(mode, [1, 3]), [4, 3]) == pytest.approx(expected)


def test_schedules():
    assert [lr_factor("linear", step, 4) for step in (1, 2, 3, 4)] == [1, 0.75, 0.5, 0.25]
    assert lr_factor("constant", 4, 4) == 1
