"""Takes groups through the engines and the rewards, in rounds.

Engines inside the ranks work only while the ranks wait for them. Every rank then runs each round
on the same news, and so makes the same decisions. For remote engines, a thread of rank 0 runs the
rounds all the time.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from megarl.cluster.world import World
from megarl.data.sample import Key, Sample, Summary
from megarl.data.sampler import Draw
from megarl.engines.engine import Request, Sampling
from megarl.job import Job
from megarl.monitor.flow import Flow
from megarl.monitor.monitor import Monitor
from megarl.rewards.pool import Pool
from megarl.rewards.scorer import Score
from megarl.rollout.fleet import Fleet

T = TypeVar("T")
IDLE_SECONDS = 0.01  # that a round waits for a reward when it has nothing else to do
LOOK_SECONDS = 1.0  # between a waiting trainer's looks for a replica that needs weights


def request_seed(run_seed: int, epoch: int, key: Key) -> int:
    """The same wherever the request runs, and different for every request."""
    entropy = [run_seed, epoch + 1, *key]  # validation is epoch -1
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))


@dataclass
class Order:
    """A group, from its admission until a step or a validation collects it."""

    draw: Draw
    size: int
    sampling: Sampling
    shape: Callable[[Sample], None] = lambda sample: None  # after its reward
    finished: int = 0
    scored: list[Summary] = field(default_factory=list)
    failures: list[Score] = field(default_factory=list)
    held: list[Sample] = field(default_factory=list)  # on this rank

    @property
    def name(self) -> int:
        """Validation may run beside training, whose groups count from 0 too."""
        return self.draw.group if self.draw.epoch >= 0 else -1 - self.draw.group

    @property
    def done(self) -> bool:
        return len(self.scored) == self.size

    def requests(self, run_seed: int) -> list[Request]:
        draw = self.draw
        seeds = (request_seed(run_seed, draw.epoch, Key(draw.group, i)) for i in range(self.size))
        return [
            Request(Key(self.name, i), draw.prompt.ids, self.sampling, seed)
            for i, seed in enumerate(seeds)
        ]


def unscored(fleet: Fleet, orders: Sequence[Order], world: World, seed: int) -> list[Sample]:
    """Generates with engines inside the ranks. Every rank gets every sample, by position."""
    fleet.submit([order.requests(seed) for order in orders])
    samples: list[Sample] = []
    while len(samples) < sum(order.size for order in orders):
        samples += [sample for part in world.gather(fleet.poll()) for sample in part]
    return sorted(samples, key=lambda sample: sample.key)


class Feed(Protocol):
    """Groups that start of their own accord. It is called with the scheduler's lock held."""

    @property
    def ready(self) -> int:
        """Whole groups that wait for the trainer."""

    def admit(self, running: int) -> Sequence[Order]:
        """Those that start now, beside so many unfinished samples."""

    def finish(self, order: Order) -> None:
        """Hears of every group that is whole and scored, whoever added it."""


class Scheduler:
    def __init__(
        self,
        job: Job,
        fleet: Fleet,
        pool: Pool,
        world: World,
        monitor: Monitor,
        feed: Feed,
        sync: Callable[[], None],
    ) -> None:
        """`sync` sends the weights again, on the main thread, to a replica that has restarted."""
        self._fleet, self._pool, self._world = fleet, pool, world
        self._monitor, self._feed = monitor, feed
        self._decode, self._seed = job.tokenizer.decode_response, job.config.run.seed
        self._sync = sync
        self.lock = threading.Condition()
        self._running = self._unscored = self._tokens = 0
        self._orders: dict[int, Order] = {}
        self._new: list[Order] = []
        self._scoring: dict[Key, Sample] = {}
        self._error: BaseException | None = None
        self._closed, self._reward_seconds = False, 0.0
        self._thread = threading.Thread(target=self._serve, name="scheduler", daemon=True)
        if fleet.remote and world.rank == 0:
            self._thread.start()

    def add(self, orders: Sequence[Order]) -> None:
        if self._world.rank == 0 or not self._fleet.remote:
            with self.lock:
                self._new += orders
                self._running += sum(order.size for order in orders)

    def only_scoring(self) -> bool:
        """For a `look`. It starts what may start, so that after a yes no token is generated."""
        self.add(self._feed.admit(self._running))
        return bool(self._unscored and not self._running)

    def wait(self, look: Callable[[], T | None]) -> T:
        """Until `look` returns something, which all ranks then get. It runs under the lock."""
        while not self._fleet.remote:
            if (found := look()) is not None:
                self._report()
                return found
            self._round()
        while True:
            found = None
            with self.lock:
                if self._world.rank == 0 and (found := look()) is None and not self._error:
                    self.lock.wait(LOOK_SECONDS)
            if self._error:
                raise self._error
            wants = found is None and self._world.rank == 0 and self._fleet.wants_weights()
            found, wants = self._world.gather((found, wants))[0]
            if found is not None:
                return found
            if wants:
                self._sync()

    def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._round()
        except BaseException as error:
            with self.lock:
                self._error = error
                self.lock.notify_all()

    def _round(self) -> None:
        with self.lock:
            self.add(self._feed.admit(self._running))
            new, self._new = self._new, []
            self._orders |= {order.name: order for order in new}
        if new:
            self._fleet.submit([order.requests(self._seed) for order in new])
            with self.lock:
                self._report()
        finished = self._fleet.poll()
        lengths = [(sample.key.group, len(sample.response_ids)) for sample in finished]
        for sample in finished:
            row = self._orders[sample.key.group].draw.prompt.row
            self._pool.submit(sample.key, row, self._decode(sample.response_ids))
            self._scoring[sample.key] = sample
        idle = self._fleet.remote or not self._running
        scored = [self._reward(*pair) for pair in self._pool.ready(IDLE_SECONDS * idle).items()]
        if self._scoring:
            self._world.pulse.tick()  # each reward has a time limit of its own
        news = lengths, scored, self._pool.seconds
        everyone = [news] if self._fleet.remote else self._world.gather(news)
        with self.lock:
            for theirs in everyone:
                self._count(*theirs[:2])
            self._reward_seconds = sum(seconds for *_, seconds in everyone)
            self._report()
            if finished or scored:
                self.lock.notify_all()

    def _reward(self, key: Key, score: Score) -> tuple[int, Summary, Score | None]:
        sample, order = self._scoring.pop(key), self._orders[key.group]
        sample.key, sample.failed = Key(order.draw.group, key.member), score.status != "ok"
        sample.reward, sample.extras = (
            score.value,
            score.extras | dict.fromkeys(score.invalid, math.nan),
        )
        sample.data_source = order.draw.prompt.row.data_source
        order.shape(sample)
        order.held.append(sample)
        return key.group, Summary.of(sample), score if sample.failed else None

    def _count(
        self, lengths: list[tuple[int, int]], rewards: list[tuple[int, Summary, Score | None]]
    ) -> None:
        for name, tokens in lengths:
            self._orders[name].finished += 1
            self._tokens += tokens * (name >= 0)
        self._running -= len(lengths)
        self._unscored += len(lengths) - len(rewards)
        for name, summary, failure in rewards:
            (order := self._orders[name]).scored.append(summary)
            order.failures += [failure] if failure else []
            if order.done:
                self._feed.finish(self._orders.pop(name))

    def _report(self) -> None:
        pools = 1 if self._fleet.remote else self._fleet.replicas
        totals = self._tokens, self._reward_seconds, self._fleet.replicas, pools * self._pool.size
        self._monitor.flow(Flow(self._running, self._unscored, self._feed.ready, *totals))
