"""A step's figures under their tags, which are verl's where verl has one."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from megarl.cluster.world import World
from megarl.data.summaries import Summaries
from megarl.memory.hardware import find_card

Metrics = dict[str, float]
HELD_OUT_LOSS = "val/loss"


def means(records: Iterable[Metrics]) -> Metrics:
    """The mean of each tag, over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for tag, value in record.items():
            values[tag].append(value)
    return {tag: float(np.mean(found)) for tag, found in values.items()}


def spread(tag: str, values: ArrayLike, weights: ArrayLike | None = None) -> Metrics:
    """The mean, the maximum and the minimum, under `tag`. Only the mean is weighted."""
    array = np.asarray(values, float)
    mean = np.average(array, weights=None if weights is None else np.asarray(weights, float))
    return {f"{tag}/mean": float(mean), f"{tag}/max": array.max(), f"{tag}/min": array.min()}


def length_metrics(batch: Summaries) -> Metrics:
    return {
        **spread("response_length", batch.column("response_tokens")),
        **spread("prompt_length", batch.column("prompt_tokens")),
        "response_length/clip_ratio": float(batch.is_cut.mean()),
    }


def batch_metrics(batch: Summaries) -> Metrics:
    """The rewards and lengths of a step's samples."""
    is_scored = ~batch.column("left_out")
    if not is_scored.any():
        return length_metrics(batch)
    rewards = batch.column("reward")[is_scored]
    groups = batch.group_places[is_scored]
    has_several = np.bincount(groups) > 1

    metrics: Metrics = {}
    if has_several.any():
        changes = (rewards[1:] != rewards[:-1]) & (groups[1:] == groups[:-1])
        all_equal = np.bincount(groups[1:], changes) == 0
        metrics["training/equal_reward_ratio"] = float(all_equal[has_several].mean())
    metrics |= spread("critic/score", rewards)
    metrics |= length_metrics(batch)
    (extras,) = _extra_means(batch, np.zeros(len(batch), np.intp), 1)
    return metrics | {f"reward/{name}/mean": mean for name, mean in extras.items()}


def source_metrics(batch: Summaries) -> Metrics:
    """Each data source's share of the step's responses, and their means."""
    sources = batch.column("source")
    count = len(batch.sources)
    is_scored = ~batch.column("left_out")
    sizes = np.bincount(sources, minlength=count)
    scored = np.bincount(sources, is_scored, count)
    rewards = np.bincount(sources, np.where(is_scored, batch.column("reward"), 0), count)
    lengths = np.bincount(sources, batch.column("response_tokens"), count)
    cut = np.bincount(sources, batch.is_cut, count)
    metrics = Metrics()
    for i, figures in enumerate(_extra_means(batch, sources, count)):
        if scored[i]:
            figures["reward"] = float(rewards[i] / scored[i])
        figures["share"] = float(sizes[i] / len(batch))
        figures["response_length"] = float(lengths[i] / sizes[i])
        figures["clip_ratio"] = float(cut[i] / sizes[i])
        source = batch.sources[i] or "unnamed"
        metrics |= {f"train-source/{source}/{name}": value for name, value in figures.items()}
    return metrics


def _extra_means(batch: Summaries, sets: NDArray[np.intp], count: int) -> list[Metrics]:
    """For each of `count` sets of samples, the mean of each extra's finite, scored values."""
    is_scored = ~batch.column("left_out")
    found: list[Metrics] = [{} for _ in range(count)]
    for name in batch.extra_names:
        values = batch.extra(name)
        is_finite = is_scored & np.isfinite(values)
        totals = np.bincount(sets[is_finite], values[is_finite], count)
        finite = np.bincount(sets[is_finite], minlength=count)
        invalid = np.bincount(sets[is_scored & np.isinf(values)], minlength=count)
        for i in np.flatnonzero(finite + invalid):
            found[i][name] = float(totals[i] / finite[i]) if finite[i] else math.nan
    return found


def speed_metrics(
    batch: Summaries, seconds: Metrics, tflop: float | None, world: World, engines: int
) -> Metrics:
    """A step's throughput and timings. `engines` counts the GPUs that only generate."""
    tokens = int(batch.tokens.sum())
    response_tokens = int(batch.column("response_tokens").sum())
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds["step"],
        "perf/throughput": tokens / seconds["step"] / (world.size + engines),
        "perf/response_tokens_per_s": response_tokens / seconds["step"],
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
