"""avg@k and pass@k for each data source, with standard errors over its prompts."""

from collections import defaultdict
from collections.abc import Iterable
from math import comb

import numpy as np
from numpy.typing import NDArray

from megarl.data.sample import Summary
from megarl.monitor.metrics import Metrics, finite_means


def best_of(values: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """For each row, the expected best of k of its values. Of zeros and ones, that is pass@k."""
    n = values.shape[1]
    chance_of_being_best = [comb(smaller, k - 1) / comb(n, k) for smaller in range(n)]
    return np.sort(values, 1) @ np.array(chance_of_being_best)


def validation_metrics(scored: Iterable[tuple[str, Summary]], n: int) -> Metrics:
    """The validation tags. `scored` has `n` samples of each prompt in a row, with their sources."""
    records_by_source = defaultdict(list)
    for source, summary in scored:
        record = {
            "reward": summary.reward,
            **summary.extras,
            "response_length": summary.response_tokens,
            "clip_ratio": summary.finish == "length",
        }
        records_by_source[source or "unnamed"].append({} if summary.left_out else record)
    metrics = Metrics()
    for source, records in sorted(records_by_source.items()):
        metrics |= _source_metrics(source, records, n)
    return metrics


def _source_metrics(source: str, records: list[Metrics], n: int) -> Metrics:
    """The tags of one data source. Its core figure is `acc` if there is one, or else the reward.

    An empty record is a response that is left out. A prompt counts in pass@k if it has k others.
    """
    averages = finite_means(records)
    core = "acc" if "acc" in averages else "reward"
    table = _score_table(records, core, n)
    counted = np.array([bool(record) for record in records]).reshape(-1, n)
    scores = [row[kept] for row, kept in zip(table, counted, strict=True) if kept.any()]
    figures = {f"mean@{n}": [row.mean() for row in scores]}
    for k in _pass_sizes(n):
        figures[f"pass@{k}"] = [best_of(row[None], k)[0] for row in scores if len(row) >= k]

    metrics = Metrics()
    for name, by_prompt in figures.items():
        metrics[f"val-core/{source}/{core}/{name}"] = np.mean(by_prompt or [np.nan]).item()
        if len(by_prompt) > 1:
            standard_error = np.std(by_prompt, ddof=1) / len(by_prompt) ** 0.5
            metrics[f"val-aux/{source}/{core}/{name}/stderr"] = standard_error
    for name, average in averages.items():
        if name != core:
            metrics[f"val-aux/{source}/{name}/mean@{n}"] = average
    return metrics


def _score_table(records: list[Metrics], name: str, n: int) -> NDArray[np.float64]:
    """The figure `name` of each sample, with a row for each prompt."""
    table = np.array([record.get(name, np.nan) for record in records], float).reshape(-1, n)
    has_score = np.isfinite(table)
    # A missing score counts as wrong, but with none at all there is nothing to measure.
    table[~has_score] = 0 if has_score.any() else np.nan
    return table


def _pass_sizes(n: int) -> list[int]:
    """The k of each pass@k: the powers of two from 2 up to n, and n itself."""
    powers = {2**exponent for exponent in range(n.bit_length())}
    return sorted((powers | {n}) - {1})
