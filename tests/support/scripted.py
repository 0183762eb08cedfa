"""Engines, rewards and ranks that follow a seed, so that a whole run takes milliseconds."""

import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from megarl.cluster.world import World
from megarl.engines.engine import Output
from megarl.rewards.score import Score
from megarl.rollout.runner import Runner

DEADLOCK_SECONDS = 30


def length(seed):
    return int(random.Random(seed).paretovariate(0.8))


class Engine:
    """A token is the version of the weights, and its log-prob is minus its position."""

    tokens_per_step = 64  # so a round is one token

    def __init__(self, slots, on_token=lambda: None):
        self._slots, self._on_token, self._running, self._lost = slots, on_token, {}, set()

    def submit(self, request):
        assert request.key not in self._running
        if request.seed % 11 == 0 and request.seed not in self._lost:
            self._lost.add(request.seed)
        else:
            self._running[request.key] = request, [], []

    def step(self):
        outputs = []
        for key, (request, made, unsent) in list(self._running.items())[: self._slots]:
            self._on_token()
            made.append(position := len(request.ids) + len(made))
            unsent.append((self._version, -position))
            stops = position >= length(request.seed)
            if stops or len(made) == request.sampling.max_tokens:
                outputs.append(self._output(key, "stop" if stops else "length"))
                del self._running[key]
        return outputs

    def flush(self):
        return [self._output(key, None) for key in self._running]

    def abort(self, keys):
        self._running = {key: x for key, x in self._running.items() if key not in keys}

    def idle(self):
        return not self._running

    def load_weights(self, buckets, experts=None):
        for bucket in buckets:
            self._version = int(bucket["version"])

    def _output(self, key, finish):
        pairs, unsent = list(self._running[key][2]), self._running[key][2]
        unsent.clear()
        return Output(key, [token for token, _ in pairs], [p for _, p in pairs], finish)


class Remote:
    """One replica that runs by itself, and dies up to three times. Each rank has a copy."""

    remote, replicas = True, 1

    def __init__(self, slots, keep_kv_cache, world, chance):
        self._slots, self._keeps, self._world, self._chance = slots, keep_kv_cache, world, chance
        self._lock, self._requests, self.restarts = threading.Lock(), {}, 0
        self._start()

    def _start(self):
        self._engine, self._empty = Engine(self._slots), True
        self._runner = Runner(self._engine, self._keeps)
        self._runner.add(self._requests.values())

    def submit(self, requests, replica, together):
        with self._lock:
            self._requests |= {request.key: request for request in requests}
            self._runner.add(requests)

    def roster(self):
        return ["its address"]

    def follow(self, roster):
        pass

    def poll(self):
        with self._lock:
            if self._world.rank == 0 and self.restarts < 3 and self._chance.random() < 0.02:
                self.restarts += 1
                self._start()
            for sample in (finished := self._runner.step()):
                del self._requests[sample.key]
            return finished

    def load_weights(self, buckets, version, experts=None):
        time.sleep(self._chance.random() / 1000)  # the old weights generate until these arrive
        with self._lock:
            self._runner.pause()
            self._engine.load_weights(buckets)
            self._runner.resume(version)
            self._empty = False
        self._world.barrier()

    def wants_weights(self):
        return self._empty

    def pause(self):
        pass


class Pool:
    """Each reward takes some rounds. A row's truth says if its groups are dull, or fail."""

    size, seconds = 1, 0.0

    def __init__(self, chance, slowest):
        self._chance, self._slowest, self._tasks = chance, slowest, {}
        self._round, self._deadline = 0, time.monotonic() + DEADLOCK_SECONDS

    def submit(self, key, task):
        assert key not in self._tasks
        row = task.row
        score = Score(self._chance.random() * (row.ground_truth != "dull"), {})
        if row.ground_truth == "fails":
            score = Score.failure("error", row, "The judge is down.")
        if row.ground_truth == "never":
            return
        self._tasks[key] = self._round + self._chance.randint(0, self._slowest), [score]

    def ready(self, seconds):
        assert time.monotonic() < self._deadline, "deadlock"
        time.sleep(seconds / 100)
        self._round += 1
        due = [key for key, (at, _) in self._tasks.items() if at < self._round]
        return {key: self._tasks.pop(key)[1] for key in due}

    def close(self):
        pass


@dataclass(frozen=True)
class _Thread(World):
    def gather(self, value):
        return self.exchange([value] * self.size)

    def stack(self, array):
        return np.stack(self.gather(array))

    def barrier(self):
        self.gather(None)

    def broadcast(self, value):
        return self.gather(value)[0]

    def exchange(self, outgoing):
        barrier, table = self.host
        table[self.rank] = [pickle.dumps(item) for item in outgoing]
        barrier.wait()
        received = [pickle.loads(table[rank][self.rank]) for rank in range(self.size)]
        barrier.wait()
        return received


def on_ranks(count, function):
    """Each rank is a thread. Returns rank 0's result."""
    barrier = threading.Barrier(count, timeout=DEADLOCK_SECONDS)
    host, errors = (barrier, {}), []

    def run(rank):
        try:
            return function(_Thread(rank, count, torch.device("cpu"), host))
        except Exception as error:
            errors.append(error)
            barrier.abort()

    with ThreadPoolExecutor(count) as threads:
        first, *_ = threads.map(run, range(count))
    if errors:
        raise errors[0]
    return first
