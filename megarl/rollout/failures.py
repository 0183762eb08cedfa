"""Counts the rewards that failed, warns of them, and stops a run that has too many."""

import math
from collections.abc import Sequence

from megarl.cluster.world import World
from megarl.config.reward import Reward
from megarl.monitor.monitor import Monitor
from megarl.rewards.pool import check_failures
from megarl.rollout.order import Order


class RewardFailures:
    """Reports a run's failed rewards. It warns once of each kind."""

    def __init__(self, settings: Reward, world: World, monitor: Monitor) -> None:
        self._settings = settings
        self._world = world
        self._monitor = monitor
        self._warned_statuses: set[str] = set()
        self._warned_extras: set[str] = set()

    def check(self, orders: Sequence[Order], total: int) -> None:
        """Raises on rank 0 if the failures so far are too many for `total` responses."""
        if self._world.rank == 0:
            failures = [score for order in orders for score in order.failures]
            check_failures(failures, total, self._settings)

    def record(self, orders: Sequence[Order], prefix: str) -> None:
        """Counts the failures of finished orders under `PREFIX/failed/*`, and warns of new ones."""
        failures = [score for order in orders for score in order.failures]
        for status in ("error", "timeout", "nan"):
            count = sum(score.status == status for score in failures)
            self._monitor.count(f"{prefix}/failed/{status}", count)
        left_out = sum(summary.left_out for order in orders for summary in order.scored)
        self._monitor.count(f"{prefix}/left_out", left_out)
        self.check(orders, sum(order.size for order in orders))
        for score in failures:
            if score.status not in self._warned_statuses:
                self._warned_statuses.add(score.status)
                fate = "is left out" if score.left_out else f"scored {score.value:g}"
                self._monitor.warn(f"{score.detail}\nIt {fate}; {prefix}/failed/* counts such.")
        for order in orders:
            self._warn_of_invalid_extras(order)

    def _warn_of_invalid_extras(self, order: Order) -> None:
        for summary in order.scored:
            for name, value in summary.extras.items():
                if math.isfinite(value) or name in self._warned_extras:
                    continue
                self._warned_extras.add(name)
                self._monitor.warn(
                    f"the reward returned {value} for {name} on {order.draw.prompt.row.where}. "
                    "Such values are no scores, and are left out of the means."
                )
