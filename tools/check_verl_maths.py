"""Compares megarl's advantages, losses and corrections with verl's own, on seeded tensors.

    pip install verl==0.9.1 && python tools/check_verl_maths.py

It prints the largest difference of each, in value and gradient, and fails above 1e-5.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos, rollout_corr_helper
from verl.workers.config import ActorConfig

from megarl.algorithms import kl
from megarl.algorithms.choice import choose_advantage
from megarl.algorithms.losses import token_weights, value_loss
from megarl.algorithms.objective import Objective
from megarl.config.algorithm import Algorithm
from megarl.training.responses import PackResponses

TOLERANCE = 1e-5
SEEDS = range(5)
RESPONSES = 12
LIMIT = 20  # tokens in a response
GAMMA = 0.97
LAM = 0.9
FIELD_WEIGHTS = {"acc": 1.0, "format": 0.5}
CLIPS = {"clip_low": 0.1, "clip_high": 0.15, "dual_clip": 1.5}
# megarl's name for each of verl's.
ADVANTAGES = {
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
    "gae": "gae",
    "gpg": "gpg",
    "gdpo": "gdpo",
    "remax": "remax",
}
LOSSES = {
    "vanilla": "ppo",
    "gspo": "gspo",
    "cispo": "cispo",
    "sapo": "sapo",
    "geo_mean": "gmpo",
    "dppo_tv": "dppo_tv",
    "dppo_kl": "dppo_kl",
    "gpg": "reinforce",
}
AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
)
# verl's `rollout_correction`, and the same as megarl's settings.
CORRECTIONS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    *(
        (
            {"rollout_is": level, "rollout_is_threshold": 1.2, "rollout_is_batch_normalize": norm},
            {"importance": {"level": level, "cap": 1.2, "normalize": norm}},
        )
        for level in ("token", "sequence")
        for norm in (False, True)
    ),
    (
        {"rollout_is": "token", "rollout_is_threshold": "0.9_1.2"},
        {"importance": {"level": "token", "floor": 0.9, "cap": 1.2, "above_cap": "drop"}},
    ),
    (
        {"rollout_rs": "token_k1,seq_max_k2", "rollout_rs_threshold": "0.9_1.2,0.02"},
        {"rejection": {"token_k1": [0.9, 1.2], "seq_max_k2": 0.02}},
    ),
    *(
        ({"rollout_rs": name, "rollout_rs_threshold": limit}, {"rejection": {name: limit}})
        for name, limit in {
            "token_k2": 0.01,
            "token_k3": 0.01,
            "seq_sum_k1": 1.2,
            "seq_sum_k2": 0.05,
            "seq_sum_k3": 0.05,
            "seq_mean_k1": 1.02,
            "seq_mean_k3": 0.005,
            "seq_max_k3": 0.02,
        }.items()
    ),
]


@dataclass
class Step:
    """Seeded responses, padded to one length as verl holds them."""

    random: np.random.Generator

    def __post_init__(self) -> None:
        self.lengths = self.random.integers(1, LIMIT + 1, RESPONSES)
        self.groups = np.arange(RESPONSES) // 4
        self.mask = torch.from_numpy(np.arange(LIMIT) < self.lengths[:, None])
        self.old = -self.normal(1.5).abs() - 0.6
        self.logprobs = (self.old + self.normal(0.4)).clamp(max=-0.01)
        self.engine = self.old + self.normal(0.1)
        self.advantages = self.normal(1)[:, :1].expand_as(self.old)

    def normal(self, scale: float) -> Tensor:
        return torch.from_numpy(self.random.normal(0, scale, (RESPONSES, LIMIT))).float()

    def on_last_token(self, scores: np.ndarray) -> Tensor:
        rewards = torch.zeros(RESPONSES, LIMIT)
        rewards[range(RESPONSES), self.lengths - 1] = torch.from_numpy(scores).float()
        return rewards

    def unpadded(self, padded: Tensor) -> list[np.ndarray]:
        return [
            row[:length].double().numpy() for row, length in zip(padded, self.lengths, strict=True)
        ]


def difference(ours: Tensor | np.ndarray, theirs: Tensor) -> float:
    return (torch.as_tensor(ours).double() - theirs.double()).abs().max().item()


def whiten(arrays: list[np.ndarray]) -> list[np.ndarray]:
    tokens = np.concatenate(arrays)
    return [(x - tokens.mean()) / np.sqrt(tokens.var(ddof=1) + 1e-8) for x in arrays]


def advantage_difference(step: Step, theirs: str, ours: str, by_deviation: bool = True) -> float:
    rewards = step.random.integers(0, 3, RESPONSES) / 2
    greedy = step.random.random(RESPONSES)
    fields = {name: step.random.random(RESPONSES) for name in FIELD_WEIGHTS}
    values = step.normal(1)
    token_rewards = step.on_last_token(rewards)
    config = AlgoConfig(
        gamma=GAMMA,
        gdpo_reward_keys=list(FIELD_WEIGHTS),
        gdpo_reward_weights=list(FIELD_WEIGHTS.values()),
    )
    arguments: dict[str, Any] = {"index": step.groups, "config": config}
    if ours in ("grpo", "dr_grpo"):
        arguments["norm_adv_by_std_in_grpo"] = by_deviation
    elif ours == "gae":
        arguments = {"values": values, "gamma": GAMMA, "lam": LAM}
    elif ours == "remax":
        arguments["reward_baselines"] = torch.from_numpy(greedy)
    elif ours == "gdpo":
        batch = {"prompts": torch.empty(RESPONSES, 0), "attention_mask": step.mask.long()}
        arguments |= {"non_tensor_batch": fields, "batch": batch}
    expected, _ = core_algos.get_adv_estimator_fn(theirs)(
        token_level_rewards=token_rewards.clone(), response_mask=step.mask.float(), **arguments
    )

    estimator = choose_advantage(Algorithm(advantage=ours, reward_fields=FIELD_WEIGHTS))
    found = estimator(
        rewards=rewards,
        groups=step.groups,
        lengths=step.lengths,
        fields=fields,
        field_weights=FIELD_WEIGHTS,
        token_rewards=step.unpadded(token_rewards),
        values=step.unpadded(values),
        greedy_rewards=greedy,
        gamma=GAMMA,
        lam=LAM,
        whiten=whiten,
    )
    by_token = np.concatenate(found) if isinstance(found, list) else found.repeat(step.lengths)
    return difference(by_token, expected[step.mask])


def our_loss(step: Step, logprobs: Tensor, settings: Algorithm) -> Tensor:
    """The loss of one update, as the actor computes it."""
    weights = token_weights(settings.loss_aggregation, step.lengths, LIMIT)
    old = step.engine if settings.old_logprobs == "engine" else step.old
    columns = {
        "weight": torch.from_numpy(weights.repeat(step.lengths)).float(),
        "old": old[step.mask],
        "engine": step.engine[step.mask],
        "advantage": step.advantages[step.mask],
    }
    one_rank = SimpleNamespace(size=lambda: 1)
    responses = PackResponses(step.mask.nonzero()[:, 0], RESPONSES, one_rank)
    tokens = logprobs[step.mask]
    objective = Objective(settings)
    if settings.importance.normalize:
        total, count = objective.importance_sums(tokens.detach(), columns, responses)
        objective.mean_importance = float(total / count)
    columns |= objective.by_response(tokens.detach(), columns, responses)
    zero = torch.zeros_like(tokens)
    return objective(tokens, zero, zero, columns)[0]


def their_loss(
    step: Step, logprobs: Tensor, mode: str, aggregation: str, correction: dict
) -> Tensor:
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=4,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_low=CLIPS["clip_low"],
        clip_ratio_high=CLIPS["clip_high"],
        clip_ratio_c=CLIPS["dual_clip"],
        policy_loss={"rollout_correction": correction},
    )
    config.global_batch_info["batch_num_tokens"] = step.mask.sum()
    mask = step.mask.float()
    old = step.engine
    weights = None
    if mode != "bypass_mode":
        old = step.old
        found, mask, _ = rollout_corr_helper.compute_rollout_correction_and_rejection_mask(
            old, step.engine, mask, **correction
        )
        weights = found.batch["rollout_is_weights"] if found else None
    loss = core_algos.get_policy_loss_fn(mode)
    return loss(old, logprobs, step.advantages, mask, aggregation, config, weights)[0]


def loss_difference(
    step: Step,
    mode: str,
    settings: dict,
    aggregation: str = "token-mean",
    correction: dict = {},  # noqa: B006
) -> float:
    algorithm = Algorithm(**CLIPS, **settings, loss_aggregation=aggregation.replace("-", "_"))
    logprobs = step.logprobs.clone().requires_grad_()
    ours = our_loss(step, logprobs, algorithm)
    theirs = their_loss(step, logprobs, mode, aggregation, correction)
    gradients = [torch.autograd.grad(loss, logprobs)[0] for loss in (ours, theirs)]
    return max(difference(ours, theirs), difference(*gradients))


def critic_difference(step: Step) -> float:
    values, old, returns = (step.normal(1) for _ in range(3))
    ours, _ = value_loss(values, old, returns, 0.5)
    theirs, _ = core_algos.compute_value_loss(values, returns, old, step.mask, 0.5)
    return difference(ours[step.mask].mean(), theirs)


def differences(step: Step) -> Iterator[tuple[str, float]]:
    for theirs, ours in ADVANTAGES.items():
        yield f"advantage {theirs}", advantage_difference(step, theirs, ours)
    yield "advantage of Dr. GRPO", advantage_difference(step, "grpo", "dr_grpo", by_deviation=False)
    for theirs, ours in LOSSES.items():
        is_by_response = ours in ("sapo", "gmpo")  # verl takes no other mean for these
        for aggregation in ["seq-mean-token-mean"] if is_by_response else AGGREGATIONS:
            yield f"loss {theirs}", loss_difference(step, theirs, {"loss": ours}, aggregation)
    for correction, settings in CORRECTIONS:
        name = " ".join(str(value) for value in correction.values())
        yield (
            f"correction {name}",
            loss_difference(step, "vanilla", settings, correction=correction),
        )
        bypass = settings | {"loss": "reinforce", "old_logprobs": "engine"}
        correction = correction | {"loss_type": "reinforce"}
        yield f"bypass {name}", loss_difference(step, "bypass_mode", bypass, correction=correction)
    for estimator in ("k1", "k2", "k3"):
        ours = kl.estimate((step.logprobs - step.old).numpy(), estimator)
        theirs = core_algos.kl_penalty(step.logprobs, step.old, estimator)
        yield f"KL {estimator}", difference(ours, theirs)
    yield "value loss", critic_difference(step)


def main() -> int:
    largest: dict[str, float] = {}
    for seed in SEEDS:
        for name, found in differences(Step(np.random.default_rng(seed))):
            largest[name] = float(np.maximum(found, largest.get(name, 0)))  # a NaN stays
    for name, found in largest.items():
        print(f"{found:8.1e}  {name}{'' if found <= TOLERANCE else '  FAILS'}")
    return int(not all(found <= TOLERANCE for found in largest.values()))


if __name__ == "__main__":
    sys.exit(main())
