"""Drives one engine on every rank, and owns the responses until they finish."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megarl.cluster.world import World
from megarl.data.sample import Key, Sample
from megarl.data.sampler import Draw
from megarl.monitor.progress import Advance, silent
from megarl.rollout.engine import Engine, Output, Request, Sampling

TOKENS_PER_ROUND = 32


def request_seed(run_seed: int, epoch: int, key: Key) -> int:
    """The same wherever the request runs, and different for every request."""
    entropy = [run_seed, epoch + 1, *key]  # validation is epoch -1
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))


class _Unfinished(NamedTuple):
    sample: Sample
    sampling: Sampling
    seed: int


class Scheduler:
    """Every rank makes the same calls. A replica's first rank gets its finished samples."""

    def __init__(self, engine: Engine, world: World, replica_size: int, seed: int) -> None:
        self._engine, self._world, self._seed = engine, world, seed
        self._replica, self._replicas = world.rank // replica_size, world.size // replica_size
        self._leads = world.rank % replica_size == 0
        self._unfinished: dict[Key, _Unfinished] = {}
        self._finished: list[Sample] = []

    def admit(self, draws: Sequence[Draw], samples_per_prompt: int, sampling: Sampling) -> None:
        """Replicas get equal runs of samples, so a group shares a prefix cache where it can."""
        work = [(draw, member) for draw in draws for member in range(samples_per_prompt)]
        first, last = (len(work) * (self._replica + i) // self._replicas for i in (0, 1))
        for draw, member in work[first:last]:
            key, none = Key(draw.group, member), np.empty(0, np.int32)
            sample = Sample(key, draw.prompt.ids, none, np.empty(0, np.float32), none)
            seed = request_seed(self._seed, draw.epoch, key)
            self._unfinished[key] = _Unfinished(sample, sampling, seed)

    def run(
        self,
        version: int,
        advance: Advance = silent,
        pause: Callable[[], bool] = lambda: False,
        score: Callable[[Sample], None] = lambda sample: None,
    ) -> bool:
        """Generates with the weights of `version`. True once everything admitted has finished.

        Only rank 0 asks `pause`, so it may read a clock. After a pause the engine is idle, and
        the next call carries each response on from where it stopped. `score` gets each sample as it
        finishes, while the GPU goes on with the rest.
        """
        for key, (sample, sampling, seed) in self._unfinished.items():
            left = replace(sampling, max_tokens=sampling.max_tokens - len(sample.response_ids))
            ids = np.concatenate([sample.prompt_ids, sample.response_ids])
            self._engine.submit(Request(key, ids, left, seed))

        # Each round's news is read a round later, so replicas rarely wait for each other.
        news, work = self._announce(0, False)
        while True:
            before = len(self._unfinished)
            for _ in range(-(-TOKENS_PER_ROUND // self._engine.tokens_per_step)):
                if self._unfinished:
                    self._record(self._engine.step(), version, score)
            work.wait()
            unfinished, finished, paused = news.tolist()
            advance(finished)
            if paused or not unfinished:
                break
            wanted = self._world.rank == 0 and pause()
            news, work = self._announce(before - len(self._unfinished), wanted)
        if paused:
            self._record(self._engine.abort(dict.fromkeys(self._unfinished)), version, score)
        return not unfinished

    def collect(self) -> list[Sample]:
        """The samples that finished since the last call, by position and not by finishing time."""
        finished, self._finished = self._finished, []
        return sorted(finished, key=lambda sample: sample.key)

    def _announce(self, finished: int, pause: bool) -> tuple[torch.Tensor, dist.Work]:
        news = torch.tensor([len(self._unfinished), finished, pause]) * self._leads
        return news, dist.all_reduce(news, group=self._world.host, async_op=True)

    def _record(
        self, outputs: Sequence[Output], version: int, score: Callable[[Sample], None]
    ) -> None:
        for output in outputs:
            sample = self._unfinished[output.key].sample
            sample.response_ids = np.append(sample.response_ids, np.array(output.ids, np.int32))
            sample.logprobs = np.append(sample.logprobs, np.array(output.logprobs, np.float32))
            sample.versions = np.append(
                sample.versions, np.full(len(output.ids), version, np.int32)
            )
            sample.finish = output.finish
            if output.finish:
                del self._unfinished[output.key]
                if self._leads:
                    score(sample)
                    self._finished.append(sample)
