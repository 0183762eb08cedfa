"""Starts groups ahead of their step, in runs whose samples may be stale."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megarl.config.schema import Config, Stage
from megarl.data.sampler import Draw
from megarl.rewards.pool import check_failures
from megarl.rollout.backlog import Backlog
from megarl.rollout.dynamic import GroupFilter
from megarl.rollout.order import Order


class StepOrders(NamedTuple):
    """The groups that one step used up."""

    taken: list[Order]  # to train on
    dropped: list[Order]  # by dynamic sampling, since the step before


class Admission:
    """The scheduler's `Feed`: it starts groups as the backlog allows, and keeps them for a step.

    Call it with the scheduler's lock held.
    """

    def __init__(
        self,
        config: Config,
        backlog: Backlog,
        group_filter: GroupFilter,
        make_orders: Callable[[Sequence[Draw], Stage], list[Order]],
    ) -> None:
        self._config = config
        self._backlog = backlog
        self._filter = group_filter
        self._make_orders = make_orders
        self.stage: Stage | None = None  # of the groups that start now. With None, none does
        self._orders: dict[int, Order] = {}
        self._dropped: list[Order] = []

    @property
    def ready(self) -> int:
        """The number of scored groups that wait for the trainer."""
        return len(self._backlog.ready)

    @property
    def under_way(self) -> list[Order]:
        """The groups that no step has taken yet, and those dropped since the last one."""
        return [*self._orders.values(), *self._dropped]

    def admit(self, running: int) -> list[Order]:
        """The groups that start now, given the number of samples that the engines have."""
        if not self.stage:
            return []
        group_size = self.stage.samples_per_prompt or 1
        samples_wanted = self._config.rollout.wanted_in_flight(self.stage) - running
        draws = self._backlog.admit(math.ceil(samples_wanted / group_size))
        orders = self._make_orders(draws, self.stage)
        self._orders |= {order.id: order for order in orders}
        return orders

    def finish(self, order: Order) -> None:
        """Marks a scored group as ready, or drops it if it is uninformative."""
        if order.id not in self._orders:  # of a validation, or of a synchronous step
            return
        wanted = True
        if self._config.algorithm.dynamic_sampling.metric:
            wanted = bool(self._filter.select(order.scored))
        stays = self._backlog.finish(order.id, wanted)
        if not stays:
            self._dropped.append(self._orders.pop(order.id))
            order.held = []

    def take(self) -> StepOrders | None:
        """The next step's groups, or None while it must wait."""
        groups = self._backlog.take()
        if not groups:
            self._check_progress()
            return None
        taken = [self._orders.pop(group) for group in groups]
        dropped = self._dropped
        self._dropped = []
        return StepOrders(taken, dropped)

    def _check_progress(self) -> None:
        """Stops a run in which dynamic sampling drops too much for the step ever to fill."""
        # Failed rewards make groups uninformative, so they are the first cause to name.
        if len(self._dropped) >= self._filter.prompts_per_round:
            done = self._dropped + [order for order in self._orders.values() if order.done]
            failures = [score for order in done for score in order.failures]
            check_failures(failures, sum(order.size for order in done), self._config.reward)
        if self._backlog.left and self.ready < self._config.rollout.prompts_per_step:
            self._filter.check_round_limit()
