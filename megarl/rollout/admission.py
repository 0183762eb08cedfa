"""The groups that start before their step, when samples may be stale."""

from collections.abc import Callable, Sequence

from megarl.config.schema import Config, Stage
from megarl.data.sampler import Draw
from megarl.rewards.pool import check_failures
from megarl.rollout.backlog import Backlog
from megarl.rollout.dynamic import Filter
from megarl.rollout.scheduler import Order


class Admission:
    """The scheduler's feed. Call it with the scheduler's lock held."""

    def __init__(
        self,
        config: Config,
        backlog: Backlog,
        informative: Filter,
        order: Callable[[Sequence[Draw], Stage], list[Order]],
    ) -> None:
        self._config, self._backlog, self._filter, self._order = config, backlog, informative, order
        self.stage: Stage | None = None  # of the groups that start now. With None, none does
        self._orders: dict[int, Order] = {}
        self._dropped: list[Order] = []  # as dull, since the last step

    @property
    def ready(self) -> int:
        return len(self._backlog.ready)

    @property
    def under_way(self) -> list[Order]:
        """The groups that no step has taken yet, and those dropped since the last one."""
        return [*self._orders.values(), *self._dropped]

    def admit(self, running: int) -> list[Order]:
        if not self.stage:
            return []
        size = self.stage.samples_per_prompt or 1
        wanted = self._config.rollout.wanted_in_flight(self.stage)
        orders = self._order(self._backlog.admit(-((running - wanted) // size)), self.stage)
        self._orders |= {order.name: order for order in orders}
        return orders

    def finish(self, order: Order) -> None:
        if order.name in self._orders:
            filters = self._config.algorithm.dynamic_sampling.metric
            wanted = not filters or bool(self._filter(order.scored))
            if not self._backlog.finish(order.name, wanted):
                self._dropped.append(self._orders.pop(order.name))
                order.held = []

    def take(self) -> tuple[list[Order], list[Order]] | None:
        """The next step's groups and those dropped on the way, or None while it must wait."""
        if groups := self._backlog.take():
            dropped, self._dropped = self._dropped, []
            return [self._orders.pop(group) for group in groups], dropped
        if len(self._dropped) >= self._filter.round:  # failed rewards make dull groups
            done = self._dropped + [order for order in self._orders.values() if order.done]
            failed = [score for order in done for score in order.failures]
            check_failures(failed, sum(order.size for order in done), self._config.reward)
        if self._backlog.left and self.ready < self._config.rollout.prompts_per_step:
            self._filter.check()
        return None
