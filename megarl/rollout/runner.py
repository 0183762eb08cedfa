"""Runs requests to their last token on one engine, across changes of its weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megarl.data.sample import ROUTES, Key, Routes, Sample
from megarl.engines.engine import Engine, Output, Request
from megarl.errors import RunError
from megarl.monitor.pace import WorkClock
from megarl.rollout.calls import Call, StopStrings

TOKENS_PER_ROUND = 32


@dataclass
class _Unfinished:
    """A request, and the sample that collects its tokens."""

    request: Request
    sample: Sample
    stop_strings: Sequence[str]
    retried: bool = False  # after the engine lost it

    def continuation(self) -> Request:
        """The request for the rest of the response."""
        request = self.request
        ids = np.concatenate([request.ids, self.sample.response_ids])
        tokens_left = request.sampling.max_tokens - len(self.sample.response_ids)
        return replace(request, ids=ids, sampling=replace(request.sampling, max_tokens=tokens_left))


class Runner:
    """Feeds one engine, and builds samples that record the version of each token.

    It starts paused, with no weights. The ranks of a replica must make the same calls.
    """

    def __init__(
        self, engine: Engine, keep_kv_cache: bool = False, stops: StopStrings | None = None
    ) -> None:
        self.clock = WorkClock()
        self._stops = stops
        self._engine = engine
        self._keep_kv_cache = keep_kv_cache
        self._unfinished: dict[Key, _Unfinished] = {}
        self._unsent: list[Key] = []  # unfinished, and not with the engine
        self._finished: list[Sample] = []
        self._version: int | None = None  # None while paused

    def __len__(self) -> int:
        """The number of samples that `step` has yet to return."""
        return len(self._unfinished) + len(self._finished)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests for the next `step`."""
        for request in requests:
            sample = Sample(
                request.key,
                request.ids,
                response_ids=np.empty(0, np.int32),
                logprobs=np.empty(0, np.float32),
                versions=np.empty(0, np.int32),
                images=request.images,
            )
            stop_strings = self._stops.of(request) if self._stops else ()
            self._unfinished[request.key] = _Unfinished(request, sample, stop_strings)
            self._unsent.append(request.key)

    def cancel(self, keys: Iterable[Key]) -> None:
        """Ends requests early. `step` returns their samples as they are, with no `finish`."""
        self._end([key for key in keys if key in self._unfinished])

    def step(self) -> list[Sample]:
        """Generates for one round, unless paused. Returns the samples that have finished."""
        if self._version is not None:
            self._generate()
        finished = self._finished
        self._finished = []
        return finished

    def pause(self) -> None:
        """Collects the tokens so far, after which the engine's weights may change.

        Unless the KV cache is kept, it also withdraws the requests, so that the engine may sleep.
        """
        if self._version is None:
            return
        self._record(self._engine.flush())
        if not self._keep_kv_cache:
            unsent = set(self._unsent)
            # A dict has the same order on every rank, and is as quick to search as a set.
            sent = dict.fromkeys(key for key in self._unfinished if key not in unsent)
            self._engine.abort(sent)
            self._unsent = list(self._unfinished)
        self._version = None

    def resume(self, version: int) -> None:
        """Lets `step` generate again. `version` counts the finished steps behind the weights."""
        self._version = version

    def _generate(self) -> None:
        requests = [self._unfinished[key].continuation() for key in self._unsent]
        self._unsent = []
        for request in requests:
            self._engine.submit(request)
            self.clock.count(read=len(request.ids))
        steps = math.ceil(TOKENS_PER_ROUND / self._engine.tokens_per_step)
        if any(isinstance(request, Call) for request in requests):
            steps += 1  # a step that reads a prompt gives one token, and turns come in every round
        for _ in range(steps):
            if self._unfinished:
                self._record(self._step_engine())
        if self._stops and any(each.stop_strings for each in self._unfinished.values()):
            self._record(self._engine.flush())
        if self._unfinished and self._engine.idle():
            self._retry_lost_requests()

    def _step_engine(self) -> list[Output]:
        self.clock.count(calls=1)
        with self.clock.timing():
            return self._engine.step()

    def _retry_lost_requests(self) -> None:
        for key, unfinished in self._unfinished.items():
            if unfinished.retried:
                raise RunError(f"The engine lost sample {key.member} of group {key.group} twice.")
            unfinished.retried = True
            self._unsent.append(key)

    def _record(self, outputs: Sequence[Output]) -> None:
        """Appends each output's tokens to its sample."""
        stopped = []  # by a string, which the engine knows nothing of
        for output in outputs:
            unfinished = self._unfinished[output.key]
            sample = unfinished.sample
            checked = len(sample.response_ids)
            context = len(sample.prompt_ids) + checked + len(output.ids) // 2  # their mean
            self.clock.count(scored=len(output.ids), attended=len(output.ids) * context)
            versions = np.full(len(output.ids), self._version, np.int32)
            sample.response_ids = np.append(sample.response_ids, np.array(output.ids, np.int32))
            sample.logprobs = np.append(sample.logprobs, np.array(output.logprobs, np.float32))
            sample.versions = np.append(sample.versions, versions)
            sample.finish = output.finish
            if output.routes is not None and unfinished.request.trains:
                _extend_routes(sample, output.routes)
            if self._stops and unfinished.stop_strings:
                end = self._stops.find_end(sample.response_ids, checked, unfinished.stop_strings)
                if end is not None:
                    _stop_at(sample, end)
            if output.finish:
                del self._unfinished[output.key]
                self._finished.append(sample)
            elif sample.finish:
                stopped.append(output.key)
        self._end(stopped)

    def _end(self, keys: Sequence[Key]) -> None:
        """Takes unfinished requests from the engine, and counts their samples as finished."""
        if not keys:
            return
        unsent = set(self._unsent)
        self._engine.abort(dict.fromkeys(key for key in keys if key not in unsent))
        self._finished += [self._unfinished.pop(key).sample for key in keys]
        self._unsent = [key for key in self._unsent if key in self._unfinished]


def _stop_at(sample: Sample, end: int) -> None:
    """Drops what the engine sampled after a stop string."""
    sample.finish = "stop"
    sample.response_ids = sample.response_ids[:end]
    sample.logprobs = sample.logprobs[:end]
    sample.versions = sample.versions[:end]
    if ROUTES in sample.inputs:
        sample.inputs[ROUTES] = sample.inputs[ROUTES][: len(sample.prompt_ids) + end - 1]


def _extend_routes(sample: Sample, routes: Routes) -> None:
    """Gives a sample the routes that it lacks, from the end of `routes`.

    After a pause the engine reads the whole sequence again, with new weights. The earlier tokens
    keep the routes that they were sampled with.
    """
    known = sample.inputs.get(ROUTES, routes[:0])
    missing = len(sample.prompt_ids) + len(sample.response_ids) - 1 - len(known)
    sample.inputs[ROUTES] = np.concatenate([known, routes[-missing:]])
