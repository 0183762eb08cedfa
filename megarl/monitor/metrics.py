"""A step's figures under their tags, which are verl's where verl has one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from megarl.cluster.world import World
from megarl.data.sample import Summary
from megarl.memory.hardware import find_card

Metrics = dict[str, float]
HELD_OUT_LOSS = "val/loss"
HELD_OUT_KL = "val/teacher_kl"


def means(records: Iterable[Metrics]) -> Metrics:
    """The mean of each tag, over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for tag, value in record.items():
            values[tag].append(value)
    return {tag: float(np.mean(found)) for tag, found in values.items()}


def finite_means(records: Iterable[Metrics]) -> Metrics:
    """The mean of each tag's finite values. A tag that has none is NaN."""
    values: dict[str, list[float]] = {}
    for record in records:
        for tag, value in record.items():
            finite = values.setdefault(tag, [])
            if math.isfinite(value):
                finite.append(value)
    return {tag: float(np.mean(finite)) if finite else math.nan for tag, finite in values.items()}


def spread(tag: str, values: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    """The mean, the maximum and the minimum, under `tag`. Only the mean is weighted."""
    array = np.asarray(values, float)
    mean = np.average(array, weights=None if weights is None else np.asarray(weights, float))
    return {f"{tag}/mean": float(mean), f"{tag}/max": array.max(), f"{tag}/min": array.min()}


def length_metrics(batch: Sequence[Summary]) -> Metrics:
    return {
        **spread("response_length", [s.response_tokens for s in batch]),
        **spread("prompt_length", [s.prompt_tokens for s in batch]),
        "response_length/clip_ratio": float(np.mean([s.finish == "length" for s in batch])),
    }


def batch_metrics(batch: Sequence[Summary]) -> Metrics:
    """The rewards and lengths of a step's samples."""
    scored = [summary for summary in batch if not summary.left_out]
    if not scored:
        return length_metrics(batch)
    rewards_by_group = defaultdict(list)
    for summary in scored:
        rewards_by_group[summary.key.group].append(summary.reward)
    groups = [rewards for rewards in rewards_by_group.values() if len(rewards) > 1]

    metrics: Metrics = {}
    if groups:
        all_equal = [len(set(rewards)) == 1 for rewards in groups]
        metrics["training/equal_reward_ratio"] = float(np.mean(all_equal))
    metrics |= spread("critic/score", [summary.reward for summary in scored])
    metrics |= length_metrics(batch)
    for name, mean in finite_means(summary.extras for summary in scored).items():
        metrics[f"reward/{name}/mean"] = mean
    return metrics


def source_metrics(batch: Sequence[Summary]) -> Metrics:
    """Each data source's share of the step's responses, and their means."""
    by_source = defaultdict(list)
    for summary in batch:
        by_source[summary.data_source or "unnamed"].append(summary)
    metrics = Metrics()
    for source, summaries in by_source.items():
        scored = [s.extras | {"reward": s.reward} for s in summaries if not s.left_out]
        figures = finite_means(scored) | {
            "share": len(summaries) / len(batch),
            "response_length": float(np.mean([s.response_tokens for s in summaries])),
            "clip_ratio": float(np.mean([s.finish == "length" for s in summaries])),
        }
        metrics |= {f"train-source/{source}/{name}": value for name, value in figures.items()}
    return metrics


def speed_metrics(
    batch: Sequence[Summary], seconds: Metrics, tflop: float | None, world: World, engines: int
) -> Metrics:
    """A step's throughput and timings. `engines` counts the GPUs that only generate."""
    tokens = sum(s.tokens for s in batch)
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds["step"],
        "perf/throughput": tokens / seconds["step"] / (world.size + engines),
        "perf/response_tokens_per_s": sum(s.response_tokens for s in batch) / seconds["step"],
    }
    if tflop is not None:  # the actor may wait for its critic
        tflops = tflop / seconds["update_actor"] / world.size
        metrics["perf/tflops/actor"] = tflops
        peak = peak_tflops(world.device)
        if peak:
            metrics["perf/mfu/actor"] = tflops / peak
    return metrics | {f"timing_s/{phase}": value for phase, value in seconds.items()}


def peak_tflops(device: torch.device) -> float | None:
    """The speed of the device by its data sheet, if it is a known GPU."""
    if device.type != "cuda":
        return None
    card = find_card(torch.cuda.get_device_name(device))
    return card.tflops if card else None
