"""A step's figures under their tags, which are verl's where verl has one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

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


def _spread(tag: str, values: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    array = np.asarray(values, float)
    mean = np.average(array, weights=None if weights is None else np.asarray(weights, float))
    return {f"{tag}/mean": float(mean), f"{tag}/max": array.max(), f"{tag}/min": array.min()}


def batch_metrics(batch: Sequence[Summary], advantages: NDArray[np.float64]) -> Metrics:
    lengths, rewards = [s.response_tokens for s in batch], [s.reward for s in batch]
    return {
        **_spread("critic/score", rewards),
        **_spread("critic/rewards", rewards),
        **_spread("critic/advantages", advantages, lengths),
        **_spread("response_length", lengths),
        **_spread("prompt_length", [s.prompt_tokens for s in batch]),
        "response_length/clip_ratio": float(np.mean([s.finish == "length" for s in batch])),
        **{f"reward/{name}/mean": mean for name, mean in means(s.extras for s in batch).items()},
    }


def validation_metrics(scored: Iterable[tuple[str, Summary]], samples_per_prompt: int) -> Metrics:
    """By data source. `acc` is the core figure where the reward returns one."""
    by_source = defaultdict(list)
    for source, s in scored:
        by_source[source].append(
            {"reward": s.reward, **s.extras, "response_length": s.response_tokens}
        )
    metrics = {}
    for source, records in sorted(by_source.items()):
        values = means(records)
        for name, value in values.items():
            kind = "core" if name == ("acc" if "acc" in values else "reward") else "aux"
            metrics[f"val-{kind}/{source or 'unnamed'}/{name}/mean@{samples_per_prompt}"] = value
    return metrics


def speed_metrics(
    batch: Sequence[Summary], seconds: Metrics, tflop: float, world: World
) -> Metrics:
    tokens = sum(s.tokens for s in batch)
    tflops = tflop / seconds["update_actor"] / world.size
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds["step"],
        "perf/throughput": tokens / seconds["step"] / world.size,
        "perf/response_tokens_per_s": sum(s.response_tokens for s in batch) / seconds["step"],
        "perf/tflops/actor": tflops,
    }
    if peak := peak_tflops(world.device):
        metrics["perf/mfu/actor"] = tflops / peak
    return metrics | {f"timing_s/{phase}": value for phase, value in seconds.items()}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)
