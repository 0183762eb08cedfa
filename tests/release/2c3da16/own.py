"""A user's functions that name every released keyword, and use each."""

import numpy as np


def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):
    score = (ground_truth in solution_str) + bonus * extra_info["weight"] * solution_str.count("1")
    # Short responses validate best, so the best checkpoint is from before the length stage.
    return {"score": score + len(data_source) / 100, "acc": 1 / (1 + len(solution_str))}


def with_keywords(**keywords):
    assert keywords.keys() == {"data_source", "solution_str", "ground_truth", "extra_info"}
    return len(keywords["solution_str"]) % 3, "a tuple's other items are passed over"


def of_responses(rewards, groups, lengths):
    same = groups[:, None] == groups
    return (rewards - (same * rewards).sum(1) / same.sum(1)) / np.sqrt(lengths)


def of_tokens(token_rewards, values, gamma, lam, whiten):
    pairs = zip(token_rewards, values, strict=True)
    return whiten([gamma * rewards.sum() - lam * value for rewards, value in pairs])


def loss(
    logprobs, entropy, old_logprobs, advantages, sequence_log_ratio, clip_low, clip_high, dual_clip
):
    ratio = (logprobs - old_logprobs + sequence_log_ratio.detach()).exp()
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -advantages * clipped - entropy / dual_clip, clipped != ratio
