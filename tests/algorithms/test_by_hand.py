import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms import advantages, corrections, kl, losses
from megarl.algorithms.shaping import shaped
from megarl.config.algorithm import KL
from megarl.config.corrections import Importance
from megarl.config.reward import Reward
from megarl.training.responses import PackResponses


def test_grpo_with_interleaved_groups_and_a_group_of_one():
    found = advantages.grpo([1, 7, 0, 0, 0.25, 9, 0], [5, 2, 5, 5, 8, 2, 5])
    half = math.sqrt(0.5)
    assert found == pytest.approx([1.5, -half, -0.5, -0.5, 0.25, half, -0.5], abs=1e-5)


def test_the_other_estimators_of_responses():
    rewards, groups, lengths = [1, 0, 0, 0, 2], [0, 0, 0, 0, 1], [1, 1, 1, 1, 4]
    assert advantages.dr_grpo(rewards, groups).tolist() == [0.75, -0.25, -0.25, -0.25, 2]
    assert advantages.rloo(rewards, groups) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3, 2])
    # Over 8 tokens the baselined rewards have mean 1, and squared deviations that sum to 8.75.
    whitened = np.array([-0.25, -1.25, -1.25, -1.25, 1]) / math.sqrt(8.75 / 7)
    assert advantages.reinforce_pp_baseline(rewards, groups, lengths) == pytest.approx(whitened)
    # One token of 4 and three of 0: mean 1, population variance 3.
    normed = pytest.approx([3**0.5, -(3**-0.5)], abs=1e-4)
    assert advantages.batch_norm([4, 0], [1, 3]) == normed
    assert advantages.group_norm([4, 0, 9], [7, 7, 8], [1, 3, 5])[:2] == normed


@given(st.floats(-1e6, 1e6) | st.just(0.35), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, size):
    arguments = [reward] * size, [3] * size, range(1, size + 1)
    for estimator in (advantages.grpo, advantages.dr_grpo, advantages.rloo):
        assert not estimator(*arguments[:2]).any()
    for estimator in (advantages.reinforce_pp_baseline, advantages.group_norm):
        assert not estimator(*arguments).any()


def test_gpg_divides_by_the_share_of_rewards_that_are_not_zero():
    assert advantages.gpg([1, 0, 0, 0], [0, 0, 1, 1]).tolist() == [2, -2, 0, 0]


def test_gdpo_weighs_a_small_field_as_much_as_a_large_one():
    fields = {"acc": [100, 0, 0, 0], "format": [0, 0, 0.1, 0]}
    found = advantages.gdpo(fields, {"acc": 1, "format": 2}, [0, 0, 1, 1], [1, 1, 1, 1])
    # Before whitening they are 1, -1, 2 and -2 over the root of 2.
    assert found == pytest.approx(np.array([1, -1, 2, -2]) / math.sqrt(10 / 3), abs=1e-4)


def test_remax_takes_the_greedy_reward_from_each_tokens_return():
    assert advantages.remax([np.array([0, -1, 4.0])], [1])[0].tolist() == [2, 2, 3]


def test_gae_and_reinforce_pp_before_whitening():
    rewards, values = np.array([0, -1, 4.0]), np.array([1, 2, 3.0])
    # At gamma 1/2 the surprises are 0, -1.5 and 1; lambda 1/2 discounts them by a quarter.
    (found,) = advantages.gae([rewards], [values], 0.5, 0.5, whiten=list)
    assert found.tolist() == [-0.3125, -1.25, 1]
    assert advantages.lambda_returns(rewards, values, 0.5, 0.5).tolist() == [0.6875, 0.75, 4]
    assert advantages.reinforce_pp([rewards], 0.5, whiten=list)[0].tolist() == [0.5, 1, 4]


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=70), st.floats(0, 1))
def test_discounting_equals_the_recurrence(terms, factor):
    expected = [0.0]
    for term in reversed(terms):
        expected.insert(0, term + factor * expected[0])
    assert advantages.discounted(np.array(terms), factor) == pytest.approx(expected[:-1], abs=1e-9)


def value_and_slope(loss, logprob):
    leaf = torch.tensor(logprob, requires_grad=True)
    result = loss(leaf)
    value, clipped = result if isinstance(result, tuple) else (result, False)
    value.backward()
    return value.item(), leaf.grad.item(), bool(clipped)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope", "clipped"),
    [
        (1.1, 2, -2.2, -2.2, False),
        (1.5, 2, -2.56, 0, True),
        (0.5, 2, -1.0, -1.0, False),
        (0.5, -2, 1.6, 0, True),
        (1.5, -2, 3.0, 3.0, False),
        (4.0, -2, 6.0, 0, False),  # the dual clip
        (math.exp(100), 2, -2.56, 0, True),
    ],
)
def test_ppo(ratio, advantage, loss, slope, clipped):
    rest = torch.tensor(0.0), torch.tensor(advantage), 0.2, 0.28, 3.0
    found = value_and_slope(lambda x: losses.ppo(x, *rest), math.log(ratio))
    assert found == pytest.approx((loss, slope, clipped))


@pytest.mark.parametrize(("ratio", "expected"), [(1.1, (-2.2, -2.2, 0)), (1.5, (-2.56, 0, 1))])
def test_gspo_takes_the_responses_ratio_whatever_the_tokens(ratio, expected):
    rest = torch.tensor(math.log(ratio)), torch.tensor(2.0), 0.2, 0.28
    assert value_and_slope(lambda x: losses.gspo(x, *rest), -7.0) == pytest.approx(expected)


@pytest.mark.parametrize(("ratio", "expected"), [(0.5, (3, -1, 0)), (2, (7.2, -2.4, 1))])
def test_cispo_keeps_the_gradient_of_a_clipped_token(ratio, expected):
    rest = torch.tensor(-3 - math.log(ratio)), torch.tensor(2.0), 1.0, 0.2
    assert value_and_slope(lambda x: losses.cispo(x, *rest), -3.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"),
    [
        (1, 2, (-4, -2, 0)),
        (1, -2, (2, 2, 0)),
        (1 + math.log(3), 1, (-3, -0.75 * (1 + math.log(3)), 0)),  # the sigmoid is at 3/4
    ],
)
def test_sapo_has_the_plain_slope_at_a_ratio_of_one(ratio, advantage, expected):
    rest = torch.tensor(0.0), torch.tensor(advantage), 1.0, 2.0
    found = value_and_slope(lambda x: losses.sapo(x, *rest), math.log(ratio))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("log_ratio", "advantage", "expected"),
    [(0.5, 1, (-2, 0, 1)), (0.5, -1, (2, 2, 0)), (-0.3, -1, (2, 0, 1)), (0.3, 1, (-2, -2, 0))],
)
def test_gmpo_at_a_responses_ratio_of_two(log_ratio, advantage, expected):
    rest = torch.tensor(0.0), torch.tensor(math.log(2)), torch.tensor(advantage), 0.2, 0.4
    assert value_and_slope(lambda x: losses.gmpo(x, *rest), log_ratio) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "old", "new", "advantage", "weight"),
    [
        (losses.dppo_tv, 0.01, 0.04, 1, 4),  # PPO would clip this rare token
        (losses.dppo_tv, 0.01, 0.09, 1, 5),  # the cap
        (losses.dppo_tv, 0.6, 0.72, 1, 0),  # and PPO would not clip this one
        (losses.dppo_tv, 0.6, 0.72, -1, 1.2),
        (losses.dppo_tv, 0.6, 0.45, -1, 0.75),
        (losses.dppo_tv, 0.6, 0.3, -1, 0),
        (losses.dppo_kl, 0.5, 0.7, 1, 1.4),  # a KL of 0.087
        (losses.dppo_kl, 0.5, 0.75, 1, 0),  # 0.144
        (losses.dppo_kl, 0.5, 0.25, -1, 0.5),
    ],
)
def test_dppo(loss, old, new, advantage, weight):
    rest = torch.tensor(old).log(), torch.tensor(advantage), 0.2, 0.1, 5.0
    slope = -weight * advantage
    found = value_and_slope(lambda x: loss(x, *rest), math.log(new))
    assert found == pytest.approx((slope * math.log(new), slope, not weight), rel=1e-5)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"token_k1": [0.6, 3]}, [False, True, True]),  # it bounds the engine over the trainer
        ({"token_k1": 1.5}, [False, True, False]),
        ({"token_k3": 0.25}, [False, True, True]),  # 1 - ln 2, 0, and ln 2 - 1/2
        ({"seq_sum_k1": 1.01}, [True] * 3),
        ({"seq_mean_k2": 0.17}, [True] * 3),  # two thirds of 0.24
        ({"seq_max_k2": 0.17}, [False] * 3),
    ],
)
def test_rejection_in_one_response(limits, expected):
    responses = PackResponses(torch.zeros(3, dtype=torch.int32), 1, SimpleNamespace(size=lambda: 1))
    log_ratio = torch.tensor([2, 1, 0.5]).log()
    assert corrections.kept_tokens(log_ratio, limits, responses).tolist() == expected


@pytest.mark.parametrize(
    ("value", "target", "expected"),
    [(1.25, 2, (0.28125, -0.75, 0)), (1.75, 2, (0.125, 0, 1)), (3, 0, (4.5, 3, 0))],
)
def test_the_value_loss_from_an_old_value_of_one(value, target, expected):
    rest = torch.tensor(1.0), torch.tensor(target), 0.5
    assert value_and_slope(lambda x: losses.value_loss(x, *rest), float(value)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 2), ({"above_cap": "drop"}, 0), ({"cap": None}, 3)]
)
def test_importance_weights(settings, expected):
    weights, _ = corrections.importance_weights(
        torch.tensor([0.5, 3]).log(), Importance(**settings)
    )
    assert weights.tolist() == pytest.approx([0.5, expected])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_mean", 1.75),
        ("seq_mean_token_mean", 2.5),
        ("seq_mean_token_sum", 3.5),
        ("seq_mean_token_sum_norm", 0.35),
    ],
)
def test_aggregation(mode, expected):
    """One response of a token with loss 4, and one of three tokens with loss 1 each."""
    assert np.dot(losses.token_weights(mode, [1, 3], 10), [4, 3]) == pytest.approx(expected)


def test_the_kl_in_the_reward():
    d = np.array([-math.log(2), -100])
    assert kl.estimate(d, "k1").tolist() == d.tolist()
    assert kl.estimate(d, "k2") == pytest.approx([0.2402, 5000], abs=1e-4)
    assert kl.estimate(d, "k3") == pytest.approx([0.3069, 10], abs=1e-4)


def test_the_adaptive_weight():
    settings = KL(coef=1.0, target=0.1, horizon=1000)
    found = [kl.adapt(2.0, measured, 100, settings) for measured in (0.11, 9, 0)]
    assert found == pytest.approx([2.02, 2.04, 1.96])
    assert kl.adapt(2.0, 0, 10**6, settings) == 1.6
    assert kl.adapt(2.0, 9, 100, KL(coef=1.0)) == 2


def test_shaping():
    dapo = Reward(overlong_tokens=40, overlong_penalty=0.5)
    assert [shaped(1, n, 100, dapo) for n in (10, 60, 80, 100)] == [1, 1, 0.75, 0.5]
    assert [shaped(x, 100, 100, Reward(scale=10, shift=-5)) for x in (0, 1)] == [-5, 5]
