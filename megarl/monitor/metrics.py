"""A step's figures under their tags, which are verl's where verl has one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from megarl.cluster.world import World
from megarl.data.sample import Summary

Metrics = dict[str, float]
# Dense bf16 TFLOP/s. The first name that is part of the device's decides.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TFLOPS |= {"H800": 989, "H20": 148, "B200": 2250, "A100": 312, "A800": 312}
_PEAK_TFLOPS |= {"RTX A4": 0, "A40": 150, "L40S": 362, "L40": 181}


def means(records: Iterable[Metrics]) -> Metrics:
    """Of each tag, over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for tag, value in record.items():
            values[tag].append(value)
    return {tag: float(np.mean(found)) for tag, found in values.items()}


def spread(tag: str, values: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    array = np.asarray(values, float)
    mean = np.average(array, weights=None if weights is None else np.asarray(weights, float))
    return {f"{tag}/mean": float(mean), f"{tag}/max": array.max(), f"{tag}/min": array.min()}


def batch_metrics(batch: Sequence[Summary]) -> Metrics:
    lengths = [s.response_tokens for s in batch]
    return {
        **spread("critic/score", [s.reward for s in batch]),
        **spread("response_length", lengths),
        **spread("prompt_length", [s.prompt_tokens for s in batch]),
        "response_length/clip_ratio": float(np.mean([s.finish == "length" for s in batch])),
        **{f"reward/{name}/mean": mean for name, mean in means(s.extras for s in batch).items()},
    }


def speed_metrics(
    batch: Sequence[Summary], seconds: Metrics, tflop: float | None, world: World
) -> Metrics:
    tokens = sum(s.tokens for s in batch)
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds["step"],
        "perf/throughput": tokens / seconds["step"] / world.size,
        "perf/response_tokens_per_s": sum(s.response_tokens for s in batch) / seconds["step"],
    }
    if tflop is not None:  # the actor may wait for its critic
        metrics["perf/tflops/actor"] = tflops = tflop / seconds["update_actor"] / world.size
        if peak := peak_tflops(world.device):
            metrics["perf/mfu/actor"] = tflops / peak
    return metrics | {f"timing_s/{phase}": value for phase, value in seconds.items()}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)
