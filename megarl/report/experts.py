"""How a run with experts routes its tokens."""

from dataclasses import dataclass

import numpy as np

from megarl.report.run import EMPTY_CURVE, Run

IMBALANCE = "experts/load_imbalance"
REPLAYED = "experts/replayed_ratio"
REROUTED = "experts/rerouted_ratio"
BALANCE_LOSS = "experts/balance_loss"
RECENT_STEPS = 10


@dataclass(frozen=True)
class Routing:
    """The means of the newest steps."""

    load_imbalance: float
    replayed_ratio: float | None
    rerouted_ratio: float | None  # None: nothing was replayed, so nothing was compared

    def __str__(self) -> str:
        load = f"a layer's busiest has {self.load_imbalance:.2f}× the mean load."
        if not self.replayed_ratio or self.rerouted_ratio is None:
            return f"Experts: {load} No routes are replayed."
        return (
            f"Experts: {load} {self.replayed_ratio:.0%} of tokens are replayed. In a layer, the "
            f"trainer would have routed {self.rerouted_ratio:.1%} of those otherwise."
        )


def recent_routing(run: Run) -> Routing | None:
    """None for a model without experts."""
    imbalance = _recent_mean(run, IMBALANCE)
    if imbalance is None:
        return None
    return Routing(imbalance, _recent_mean(run, REPLAYED), _recent_mean(run, REROUTED))


def _recent_mean(run: Run, tag: str) -> float | None:
    steps, values = run.curves.get(tag, EMPTY_CURVE)
    recent = values[np.isin(steps, run.steps[-RECENT_STEPS:]) & np.isfinite(values)]
    return float(recent.mean()) if len(recent) else None
