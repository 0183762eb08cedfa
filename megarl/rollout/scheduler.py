"""Takes groups through the engines and the rewards, in rounds.

Colocated engines work only while the ranks wait for them. Every rank then runs each round and
learns what all the others finished, so all make the same decisions. For remote engines, a thread
of rank 0 runs the rounds all the time.
"""

import math
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from megarl.cluster.world import World
from megarl.data.rendering import Chat
from megarl.data.row import Row
from megarl.data.sample import Key, Sample, Summary
from megarl.job import Job
from megarl.monitor.flow import Flow
from megarl.monitor.monitor import Monitor
from megarl.rewards.grader import Grader
from megarl.rewards.response import Response
from megarl.rewards.score import Score
from megarl.rollout.episodes.scoring import as_episode, needs_function, with_own_reward
from megarl.rollout.fleet import Fleet
from megarl.rollout.order import VALIDATION_EPOCH, Order

T = TypeVar("T")
IDLE_SECONDS = 0.01  # that a round waits for a reward when it has nothing else to do
POLL_SECONDS = 1.0  # between a waiting trainer's checks for a replica that needs weights


class Feed(Protocol):
    """A source of groups that start ahead of their step, called under the scheduler's lock."""

    @property
    def ready(self) -> int:
        """The number of scored groups that wait for the trainer."""

    def admit(self, running: int) -> Sequence[Order]:
        """The groups that start now, given the number of samples that the engines have."""

    def finish(self, order: Order) -> None:
        """Called for every group once it is scored, including those that it didn't admit."""


class _Generated(NamedTuple):
    """A response that has its last token."""

    order_id: int
    tokens: int


class _Scored(NamedTuple):
    """A response that has its reward."""

    order_id: int
    summary: Summary
    failure: Score | None


class _RoundResult(NamedTuple):
    """What one rank finished in a round."""

    generated: list[_Generated]
    scored: list[_Scored]
    reward_seconds: float  # that its workers have spent since the start


class Scheduler:
    """Submits orders to the fleet and their responses to the reward pool, and tracks both.

    `lock` guards the orders and the feed against the thread that serves a remote fleet.
    """

    def __init__(
        self,
        job: Job,
        fleet: Fleet,
        grader: Grader,
        world: World,
        monitor: Monitor,
        feed: Feed,
        sync: Callable[[], None],
    ) -> None:
        """`sync` sends the weights again, on the main thread, to a replica that has restarted."""
        self._fleet = fleet
        self._grader = grader
        self._world = world
        self._monitor = monitor
        self._feed = feed
        self._sync = sync
        self._decode = job.tokenizer.decode_response
        self._data = job.config.data
        self._reward = job.config.reward
        self._seed = job.config.run.seed

        self.lock = threading.Condition()
        self._unsubmitted: list[Order] = []
        self._orders: dict[int, Order] = {}  # submitted, and not yet done
        self._scoring: dict[Key, Sample] = {}  # with this rank's reward pool
        self._without_function: list[Key] = []  # those of them that need nothing of the pool
        # Totals over all ranks, as `Flow` describes them.
        self._running = 0
        self._unscored = 0
        self._tokens = 0
        self._reward_seconds = 0.0

        self._error: BaseException | None = None  # that ended the thread
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="scheduler", daemon=True)
        if fleet.remote and world.rank == 0:
            self._thread.start()

    def add(self, orders: Sequence[Order]) -> None:
        """Queues orders for the next round. With a remote fleet, only rank 0's count."""
        if self._fleet.remote and self._world.rank != 0:
            return
        with self.lock:
            self._unsubmitted += orders
            self._running += sum(order.size for order in orders)

    def only_scoring(self) -> bool:
        """Whether generation has ended and only rewards are outstanding.

        It admits new groups first, so that no token is generated after a yes. Call it from the
        `condition` of `wait_for`.
        """
        self.add(self._feed.admit(self._running))
        return self._unscored > 0 and self._running == 0

    def wait_for(self, condition: Callable[[], T | None]) -> T:
        """Waits until `condition` returns something other than None, which all ranks then get.

        `condition` never runs while a round changes the orders.
        """
        if self._fleet.remote:
            return self._wait_for_thread(condition)
        while True:
            result = condition()
            if result is not None:
                self._report_flow()
                return result
            self._run_round()

    def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._thread.join()

    def _wait_for_thread(self, condition: Callable[[], T | None]) -> T:
        """Rank 0 checks the condition. Meanwhile all ranks send weights to restarted replicas."""
        while True:
            result = None
            wants_weights = False
            if self._world.rank == 0:
                result = self._check_or_sleep(condition)
                wants_weights = result is None and self._fleet.wants_weights()
            result, wants_weights = self._world.broadcast((result, wants_weights))
            if result is not None:
                return result
            if wants_weights:
                self._sync()

    def _check_or_sleep(self, condition: Callable[[], T | None]) -> T | None:
        """Returns the condition's result. If that is None, it first waits for some progress."""
        with self.lock:
            result = condition()
            if result is None and not self._error:
                self.lock.wait(POLL_SECONDS)
        if self._error:
            raise self._error
        return result

    def _serve(self) -> None:
        """Runs rounds until `close`, and leaves any error for the main thread to raise."""
        try:
            while not self._closed:
                self._run_round()
        except BaseException as error:
            with self.lock:
                self._error = error
                self.lock.notify_all()

    def _run_round(self) -> None:
        self._submit_new_orders()
        generated = [self._start_scoring(sample) for sample in self._fleet.poll()]
        scored = self._collect_scores()

        own = _RoundResult(generated, scored, self._grader.pool.seconds)
        results = [own] if self._fleet.remote else self._world.gather(own)
        with self.lock:
            for result in results:
                self._record(result)
            self._reward_seconds = sum(result.reward_seconds for result in results)
            self._report_flow()
            if generated or scored:
                self.lock.notify_all()

    def _submit_new_orders(self) -> None:
        with self.lock:
            self.add(self._feed.admit(self._running))
            orders = self._unsubmitted
            self._unsubmitted = []
            self._orders |= {order.id: order for order in orders}
        if orders:
            groups = [order.requests(self._seed) for order in orders]
            self._fleet.submit(groups, whole=self._grader.needs_groups)
            with self.lock:
                self._report_flow()

    def _start_scoring(self, sample: Sample) -> _Generated:
        order = self._orders[sample.key.group]
        row = order.draw.prompt.row
        if needs_function(sample, row, self._reward):
            self._grader.submit(sample.key, self._response(sample, row), order.size)
        else:
            self._grader.withdraw(sample.key, order.size)
            self._without_function.append(sample.key)
        self._scoring[sample.key] = sample
        return _Generated(order.id, sum(len(line.logprobs) for line in sample.lines))

    def _response(self, sample: Sample, row: Row) -> Response:
        text = self._decode(sample.response_ids)
        prompt = Chat.of(row, self._data).messages
        messages = [*prompt, {"role": "assistant", "content": text}]
        # An array of the standard library's, because workers stay free of NumPy.
        ids = array("i", sample.response_ids.astype(np.intc).tobytes())
        response = Response(row, text, ids, sample.finish, messages, len(prompt))
        if sample.transcript:
            return as_episode(response, sample.transcript, self._reward)
        return response

    def _collect_scores(self) -> list[_Scored]:
        """Takes the rewards that are ready. It waits for one only if that delays no generation."""
        idle = self._fleet.remote or not self._running
        scores = self._grader.ready(IDLE_SECONDS if idle else 0)
        scores |= {key: Score(0.0, {}) for key in self._without_function}
        self._without_function = []
        scored = [self._apply_score(key, score) for key, score in scores.items()]
        if self._scoring:
            self._world.pulse.tick()  # no stall: each reward has a time limit of its own
        return scored

    def _apply_score(self, key: Key, score: Score) -> _Scored:
        """Completes a sample with its reward, and leaves it with its order on this rank."""
        sample = self._scoring.pop(key)
        order = self._orders[key.group]
        trains = order.draw.epoch != VALIDATION_EPOCH
        score = with_own_reward(score, sample, order.draw.prompt.row, trains)
        sample.key = Key(order.draw.group, key.member)  # no longer by the order's id
        sample.failed = score.status != "ok" or sample.is_failed_episode
        sample.left_out = score.left_out
        sample.reward = score.value
        sample.extras = score.extras | dict.fromkeys(score.invalid, math.nan)
        sample.data_source = order.draw.prompt.row.data_source
        if order.shape_reward:
            order.shape_reward(sample)
        order.held.append(sample)
        return _Scored(order.id, Summary.of(sample), score if score.status != "ok" else None)

    def _record(self, result: _RoundResult) -> None:
        """Adds one rank's round to the orders and the totals."""
        for generated in result.generated:
            self._orders[generated.order_id].generated += 1
            if generated.order_id >= 0:  # not validation
                self._tokens += generated.tokens
        self._running -= len(result.generated)
        self._unscored += len(result.generated) - len(result.scored)
        for scored in result.scored:
            order = self._orders[scored.order_id]
            order.scored.append(scored.summary)
            if scored.failure:
                order.failures.append(scored.failure)
            if order.done:
                del self._orders[order.id]
                self._feed.finish(order)

    def _report_flow(self) -> None:
        pools = 1 if self._fleet.remote else self._fleet.replicas
        flow = Flow(
            running=self._running,
            unscored=self._unscored,
            ready=self._feed.ready,
            tokens=self._tokens,
            reward_seconds=self._reward_seconds,
            replicas=self._fleet.replicas,
            reward_workers=pools * self._grader.pool.size,
        )
        self._monitor.flow(flow)
