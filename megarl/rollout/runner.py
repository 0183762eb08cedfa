"""One engine's responses, from their order to their last token, across changes of the weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megarl.data.sample import Key, Sample
from megarl.engines.engine import Engine, Output, Request
from megarl.errors import RunError

TOKENS_PER_ROUND = 32


@dataclass
class _Unfinished:
    request: Request
    sample: Sample
    lost: bool = False  # once already


class Runner:
    """The ranks of a replica must make the same calls. It starts paused, with no weights."""

    def __init__(self, engine: Engine, keep_kv_cache: bool = False) -> None:
        self._engine, self._keeps = engine, keep_kv_cache
        self._unfinished: dict[Key, _Unfinished] = {}
        self._unsent: list[Key] = []
        self._finished: list[Sample] = []
        self._version: int | None = None

    def __len__(self) -> int:
        """The samples that `step` has yet to return."""
        return len(self._unfinished) + len(self._finished)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            none = np.empty(0, np.int32)
            sample = Sample(request.key, request.ids, none, np.empty(0, np.float32), none)
            self._unfinished[request.key] = _Unfinished(request, sample)
            self._unsent.append(request.key)

    def step(self) -> list[Sample]:
        """A round of generation, unless paused. Returns the samples that have finished."""
        if self._version is not None:
            self._send()
            for _ in range(-(-TOKENS_PER_ROUND // self._engine.tokens_per_step)):
                if self._unfinished:
                    self._record(self._engine.step())
            if self._unfinished and self._engine.idle():
                self._retry()
        finished, self._finished = self._finished, []
        return finished

    def pause(self) -> None:
        """After this the engine's weights may change. Without a kept cache, it may sleep too."""
        if self._version is not None:
            self._record(self._engine.flush())
            if not self._keeps:
                unsent = set(self._unsent)
                self._engine.abort(dict.fromkeys(k for k in self._unfinished if k not in unsent))
                self._unsent = list(self._unfinished)
            self._version = None

    def resume(self, version: int) -> None:
        """`version` counts the finished steps behind the engine's weights."""
        self._version = version

    def _send(self) -> None:
        for key in self._unsent:
            request, sample = self._unfinished[key].request, self._unfinished[key].sample
            left = request.sampling.max_tokens - len(sample.response_ids)
            ids = np.concatenate([request.ids, sample.response_ids])
            sampling = replace(request.sampling, max_tokens=left)
            self._engine.submit(replace(request, ids=ids, sampling=sampling))
        self._unsent = []

    def _retry(self) -> None:
        for key, unfinished in self._unfinished.items():
            if unfinished.lost:
                raise RunError(f"The engine lost sample {key.member} of group {key.group} twice.")
            unfinished.lost = True
            self._unsent.append(key)

    def _record(self, outputs: Sequence[Output]) -> None:
        for output in outputs:
            sample = self._unfinished[output.key].sample
            versions = np.full(len(output.ids), self._version, np.int32)
            sample.response_ids = np.append(sample.response_ids, np.array(output.ids, np.int32))
            sample.logprobs = np.append(sample.logprobs, np.array(output.logprobs, np.float32))
            sample.versions, sample.finish = np.append(sample.versions, versions), output.finish
            if output.finish:
                self._finished.append(self._unfinished.pop(output.key).sample)
