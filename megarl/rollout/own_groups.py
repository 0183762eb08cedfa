"""The groups that this rank looks after: it tokenises, scores and holds them, and no others."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from megarl.cluster.pulse import Pulse
from megarl.data.rendering import Chat
from megarl.data.row import Row
from megarl.data.sample import Key, Sample
from megarl.data.summaries import Rows
from megarl.engines.engine import Request
from megarl.job import Job
from megarl.rewards.grader import Grader
from megarl.rewards.response import Response
from megarl.rewards.score import Score
from megarl.rollout.dynamic import metric_value
from megarl.rollout.episodes.scoring import as_episode, needs_function, with_own_reward
from megarl.rollout.fleet import Fleet
from megarl.rollout.ledger import COUNTS, PART, Problem, Progress
from megarl.rollout.order import VALIDATION_EPOCH, Order

IDLE_SECONDS = 0.01  # that a round waits for a reward when it has nothing else to do

MakeOrder = Callable[[int, int, int], Order]  # from a group's id, size and length limit


class _Own(NamedTuple):
    """A group, or the part of it that is here."""

    order: Order
    members: int
    replica: int


class OwnGroups:
    """Takes this rank's groups through the fleet and the grader.

    One thread calls it, except that any may `release` groups that are all scored.
    """

    def __init__(
        self, job: Job, fleet: Fleet, grader: Grader, pulse: Pulse, make_order: MakeOrder
    ) -> None:
        self.grader = grader
        self._fleet = fleet
        self._pulse = pulse
        self._make_order = make_order
        self._decode = job.tokenizer.decode_response
        self._data = job.config.data
        self._reward = job.config.reward
        self._seed = job.config.run.seed
        self._metric = job.config.algorithm.dynamic_sampling.metric

        self._groups: dict[int, _Own] = {}
        self._scoring: dict[Key, Sample] = {}  # with the grader
        self._without_function: list[Key] = []  # those of them that need nothing of it
        self._invalid_extras: set[str] = set()  # reported already
        self._seconds_reported = 0.0

    def start(self, assignments: Rows, together: Sequence[int] = ()) -> None:
        """Submits these `ASSIGNMENT`s. `together` has `Fleet.submit`'s number for each replica."""
        requests = defaultdict[int, list[Request]](list)
        for group, size, max_tokens, first, end, replica in assignments.tolist():
            order = self._make_order(group, size, max_tokens)
            self._groups[group] = _Own(order, end - first, replica)
            requests[replica] += order.requests(self._seed, range(first, end))
        for replica, own in requests.items():
            self._fleet.submit(own, replica, together[replica] if together else 0)

    def advance(self, is_idle: bool) -> Progress:
        """Runs one round. It waits for a reward only if it `is_idle`: that delays no generation."""
        counts = defaultdict[int, Counter[str]](Counter)  # by replica
        for sample in self._fleet.poll():
            counted = counts[self._groups[sample.key.group].replica]
            counted["generated"] += 1
            if sample.key.group < 0:
                counted["validated"] += 1
            else:
                counted["tokens"] += sum(len(line.logprobs) for line in sample.lines)
            self._start_scoring(sample)

        parts = []
        problems = []
        for key, score in self._collect_scores(is_idle).items():
            order, members, replica = self._groups[key.group]
            problems += self._apply_score(self._scoring.pop(key), score, order)
            counts[replica]["scored"] += 1
            if len(order.held) == members:
                parts.append(self._part(order))

        names = (COUNTS.names or ())[1:]
        records = [(replica, *(own[name] for name in names)) for replica, own in counts.items()]
        rows = np.array(records, COUNTS)
        if len(rows):
            seconds = self.grader.pool.seconds
            rows["reward_seconds"][0] = seconds - self._seconds_reported
            self._seconds_reported = seconds
        return Progress(rows, np.array(parts, PART), problems)

    def discard(self, ids: Sequence[int]) -> None:
        """Frees the samples of groups that no step will train on."""
        for group in ids:
            if own := self._groups.get(group):
                own.order.held = []

    def release(self, ids: Sequence[int]) -> list[Order]:
        """Removes and returns those of these groups that are here."""
        here = np.array(list(self._groups), np.int64)
        chosen = here[np.isin(here, np.array(ids, np.int64))]
        return [self._groups.pop(group).order for group in chosen.tolist()]

    def _start_scoring(self, sample: Sample) -> None:
        order = self._groups[sample.key.group].order
        row = order.draw.prompt.row
        if needs_function(sample, row, self._reward):
            self.grader.submit(sample.key, self._response(sample, row), order.size)
        else:
            self.grader.withdraw(sample.key, order.size)
            self._without_function.append(sample.key)
        self._scoring[sample.key] = sample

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

    def _collect_scores(self, is_idle: bool) -> dict[Key, Score]:
        scores = self.grader.ready(IDLE_SECONDS if is_idle else 0)
        scores |= {key: Score(0.0, {}) for key in self._without_function}
        self._without_function = []
        if len(self._scoring) > len(scores):
            self._pulse.tick()  # no stall: each reward has a time limit of its own
        return scores

    def _apply_score(self, sample: Sample, score: Score, order: Order) -> list[Problem]:
        """Completes a sample with its reward, and leaves it with its order."""
        row = order.draw.prompt.row
        trains = order.draw.epoch != VALIDATION_EPOCH
        score = with_own_reward(score, sample, row, trains)
        sample.key = Key(order.draw.group, sample.key.member)  # no longer by the order's id
        sample.failed = score.status != "ok" or sample.is_failed_episode
        sample.left_out = score.left_out
        sample.reward = score.value
        sample.extras = score.extras | dict.fromkeys(score.invalid, math.nan)
        sample.data_source = row.data_source
        if order.shape_reward:
            order.shape_reward(sample)
        order.held.append(sample)
        if sample.course and not order.is_greedy(sample.key.member):
            order.courses.append(sample.course)

        invalid = {
            name: value
            for name, value in sample.extras.items()
            if not math.isfinite(value) and name not in self._invalid_extras
        }
        self._invalid_extras.update(invalid)
        if not (sample.failed or invalid):
            return []
        failure = score if score.status != "ok" else None
        course = sample.course if sample.is_failed_episode else None
        return [Problem(order.id, row.where, failure, course, invalid)]

    def _part(self, order: Order) -> tuple[float, ...]:
        """The `PART` of an order whose samples here are all scored."""
        rewarded = [sample for sample in order.held if not sample.left_out]
        values = []
        if self._metric and order.draw.epoch != VALIDATION_EPOCH:
            values = [metric_value(sample, self._metric) for sample in rewarded]
        return (
            order.id,
            len(order.held),
            len(rewarded),
            sum(sample.finish == "length" for sample in order.held),
            math.fsum(sample.reward for sample in rewarded),
            min(values, default=math.inf),
            max(values, default=-math.inf),
        )
