"""avg@k and pass@k for each data source, with standard errors over its prompts."""

from math import comb, nan

import numpy as np
from numpy.typing import NDArray

from megarl.data.summaries import Mask, Summaries
from megarl.monitor.metrics import Metrics

Values = NDArray[np.float64]


def best_of(values: Values, k: int) -> Values:
    """For each row, the expected best of k of its values. Of zeros and ones, that is pass@k."""
    n = values.shape[1]
    chance_of_being_best = [comb(smaller, k - 1) / comb(n, k) for smaller in range(n)]
    return np.sort(values, 1) @ np.array(chance_of_being_best)


def validation_metrics(batch: Summaries, n: int) -> Metrics:
    """The validation tags. `batch` has `n` samples of each prompt."""
    names = np.array([source or "unnamed" for source in batch.sources])
    metrics = Metrics()
    for source in sorted(set(names.tolist())):
        own = batch.only((names == source)[batch.column("source")])
        if own:
            metrics |= _source_metrics(source, own, n)
    return metrics


def _source_metrics(source: str, batch: Summaries, n: int) -> Metrics:
    """The tags of one data source. Its core figure is `acc` if there is one, or else the reward.

    A prompt counts in pass@k if k of its responses aren't left out.
    """
    figures = _figures(batch)
    core = "acc" if "acc" in figures else "reward"
    is_counted = ~batch.column("left_out")
    scores = figures.pop(core, np.full(len(batch), np.nan))
    has_score = np.isfinite(scores)
    # A missing score counts as wrong, but with none at all there is nothing to measure.
    scores = np.where(has_score, scores, 0 if has_score.any() else np.nan)
    tables = _tables_by_count(scores.reshape(-1, n), is_counted.reshape(-1, n))

    by_name = {f"mean@{n}": [table.mean(1) for table in tables]}
    for k in _pass_sizes(n):
        by_name[f"pass@{k}"] = [best_of(table, k) for table in tables if table.shape[1] >= k]
    metrics = Metrics()
    for name, parts in by_name.items():
        by_prompt = np.concatenate(parts or [[np.nan]])
        metrics[f"val-core/{source}/{core}/{name}"] = by_prompt.mean().item()
        if len(by_prompt) > 1:
            standard_error = by_prompt.std(ddof=1).item() / len(by_prompt) ** 0.5
            metrics[f"val-aux/{source}/{core}/{name}/stderr"] = standard_error
    for name, values in figures.items():
        finite = values[np.isfinite(values)]
        metrics[f"val-aux/{source}/{name}/mean@{n}"] = finite.mean().item() if len(finite) else nan
    return metrics


def _figures(batch: Summaries) -> dict[str, Values]:
    """Each figure that any response has. It is NaN where one lacks it, or is left out."""
    own_reward = batch.extra("reward")  # a reward's field of that name comes first
    columns = {"reward": own_reward} | {name: batch.extra(name) for name in batch.extra_names}
    columns |= {
        "reward": np.where(np.isnan(own_reward), batch.column("reward"), own_reward),
        "response_length": batch.column("response_tokens"),
        "clip_ratio": batch.is_cut,
    }
    left_out = batch.column("left_out")
    figures = {name: np.where(left_out, np.nan, values) for name, values in columns.items()}
    return {name: values for name, values in figures.items() if not np.isnan(values).all()}


def _tables_by_count(scores: Values, is_counted: Mask) -> list[Values]:
    """The scores that count, with a row for each prompt, and a table for each length of row."""
    counts = is_counted.sum(1)
    return [
        scores[is_counted & (counts == count)[:, None]].reshape(-1, count)
        for count in np.unique(counts[counts > 0])
    ]


def _pass_sizes(n: int) -> list[int]:
    """The k of each pass@k: the powers of two from 2 up to n, and n itself."""
    powers = {2**exponent for exponent in range(n.bit_length())}
    return sorted((powers | {n}) - {1})
