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


def means(records: Iterable[Metrics]) -> Metrics:
    """Of each tag, over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for tag, value in record.items():
            values[tag].append(value)
    return {tag: float(np.mean(found)) for tag, found in values.items()}


def finite_means(records: Iterable[Metrics]) -> Metrics:
    """As `means`, over the finite values. A tag that has none is NaN."""
    records = list(records)
    tags = dict.fromkeys((tag for record in records for tag in record), math.nan)
    return tags | means({tag: x for tag, x in r.items() if math.isfinite(x)} for r in records)


def spread(tag: str, values: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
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
    extras = finite_means(s.extras for s in batch)
    groups = defaultdict(list)
    for s in batch:
        groups[s.key.group].append(s.reward)
    equal = [len(set(rewards)) == 1 for rewards in groups.values() if len(rewards) > 1]
    return {
        **({"training/equal_reward_ratio": float(np.mean(equal))} if equal else {}),
        **spread("critic/score", [s.reward for s in batch]),
        **length_metrics(batch),
        **{f"reward/{name}/mean": mean for name, mean in extras.items()},
    }


def speed_metrics(
    batch: Sequence[Summary], seconds: Metrics, tflop: float | None, world: World, engines: int
) -> Metrics:
    """`engines` counts the GPUs that only generate."""
    tokens = sum(s.tokens for s in batch)
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds["step"],
        "perf/throughput": tokens / seconds["step"] / (world.size + engines),
        "perf/response_tokens_per_s": sum(s.response_tokens for s in batch) / seconds["step"],
    }
    if tflop is not None:  # the actor may wait for its critic
        metrics["perf/tflops/actor"] = tflops = tflop / seconds["update_actor"] / world.size
        if peak := peak_tflops(world.device):
            metrics["perf/mfu/actor"] = tflops / peak
    return metrics | {f"timing_s/{phase}": value for phase, value in seconds.items()}


def peak_tflops(device: torch.device) -> float | None:
    card = find_card(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return card.tflops if card else None
