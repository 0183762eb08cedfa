"""avg@k and pass@k for each data source, with standard errors over its prompts."""

from collections import defaultdict
from collections.abc import Iterable
from math import comb

import numpy as np
from numpy.typing import NDArray

from megarl.data.sample import Summary
from megarl.monitor.metrics import Metrics, finite_means


def best_of(values: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """For each row, the mean over all its subsets of k of their best. Of 0 and 1: pass@k."""
    n = values.shape[1]
    return np.sort(values, 1) @ np.array([comb(i, k - 1) / comb(n, k) for i in range(n)])


def validation_metrics(scored: Iterable[tuple[str, Summary]], n: int) -> Metrics:
    """`scored` has `n` samples of each prompt, in order. `acc` is the core figure if it exists."""
    by_source = defaultdict(list)
    for source, s in scored:
        record = {"reward": s.reward, **s.extras, "response_length": s.response_tokens}
        by_source[source or "unnamed"].append(record | {"clip_ratio": s.finish == "length"})
    metrics = Metrics()
    for source, records in sorted(by_source.items()):
        averages = finite_means(records)
        core = "acc" if "acc" in averages else "reward"
        table = np.array([record.get(core, np.nan) for record in records], float).reshape(-1, n)
        scored = np.isfinite(table)
        # A missing score counts as wrong, but with none at all there is nothing to measure.
        table[~scored] = 0 if scored.any() else np.nan
        sizes = sorted({n, *(2**i for i in range(1, n.bit_length()))} - {1})
        figures = {f"mean@{n}": table.mean(1)} | {f"pass@{k}": best_of(table, k) for k in sizes}
        for name, by_prompt in figures.items():
            metrics[f"val-core/{source}/{core}/{name}"] = by_prompt.mean()
            if len(by_prompt) > 1:
                error = by_prompt.std(ddof=1) / len(by_prompt) ** 0.5
                metrics[f"val-aux/{source}/{core}/{name}/stderr"] = error
        del averages[core]
        metrics |= {f"val-aux/{source}/{name}/mean@{n}": x for name, x in averages.items()}
    return metrics
