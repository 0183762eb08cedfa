"""Stop strings end a response at the token that completes one, whenever the runner looks."""

import random

import numpy as np
import pytest

from megarl.data.sample import ROUTES, Key
from megarl.engines.engine import Output, Request, Sampling
from megarl.rollout.calls import Call, StopStrings
from megarl.rollout.runner import Runner

PIECES = [b"a", b"b", b"ab", b"<", b"/x>", b"x> and more", b"\xc3", b"\xa9"]
PROMPT = np.array([0, 1], np.int32)


def decode(ids):
    return b"".join(PIECES[i] for i in ids).decode(errors="replace")


def tokens(seed, count):
    return random.Random(seed).choices(range(len(PIECES)), k=count)


class Engine:
    """Samples `tokens(seed)` in bursts. A token's log-prob and route are its position."""

    def __init__(self, burst):
        self.tokens_per_step = 32
        self._burst = burst
        self._running = {}  # the request, the tokens made, and the tokens returned

    def submit(self, request):
        assert request.key not in self._running
        self._running[request.key] = [request, 0, 0]

    def step(self):
        for state in self._running.values():
            state[1] = min(state[1] + self._burst, state[0].sampling.max_tokens)
        full = [key for key, (r, made, _) in self._running.items() if made == r.sampling.max_tokens]
        outputs = [self._output(key, "length") for key in full]
        self.abort(full)
        return outputs

    def flush(self):
        return [self._output(key, None) for key in self._running]

    def abort(self, keys):
        for key in keys:
            del self._running[key]

    def idle(self):
        return not self._running

    def _output(self, key, finish):
        request, made, returned = self._running[key]
        self._running[key][2] = made
        before = len(request.ids) - len(PROMPT)
        places = range(before + returned, before + made)
        ids = tokens(request.seed, before + made)[places.start :]
        routes = np.arange(len(request.ids) + made - 1, dtype=np.uint8).reshape(-1, 1, 1)
        return Output(key, ids, list(places), finish, routes if ids else None)


@pytest.mark.parametrize("burst", [1, 3, 64])
@pytest.mark.parametrize("keep_kv_cache", [False, True])
def test_a_response_ends_with_the_token_that_completes_a_string(burst, keep_kv_cache):
    engine = Engine(burst)
    runner = Runner(engine, keep_kv_cache, StopStrings(decode, ["</x>"]))
    sampling = Sampling(40, ())
    runner.add(Request(Key(0, seed), PROMPT, sampling, seed) for seed in range(40))
    runner.add(Call(Key(1, seed), PROMPT, sampling, seed, stop=("éa", "<x>")) for seed in range(40))
    samples = []
    while runner:
        runner.resume(0)
        samples += runner.step() + runner.step()
        runner.pause()

    assert len(samples) == 80 and engine.idle()
    assert {sample.finish for sample in samples} == {"stop", "length"}
    for sample in samples:
        strings = ["</x>", "éa", "<x>"] if sample.key.group else ["</x>"]
        free = tokens(sample.key.member, 40)
        ends = [n for n in range(1, 41) if any(s in decode(free[:n]) for s in strings)]
        end = min(ends, default=40)
        assert sample.response_ids.tolist() == free[:end]
        assert sample.finish == ("stop" if ends else "length")
        assert sample.logprobs.tolist() == list(range(end)) and len(sample.versions) == end
        assert sample.inputs[ROUTES].flatten().tolist() == list(range(len(PROMPT) + end - 1))


def test_a_cancelled_request_leaves_the_engine_whether_or_not_it_was_sent():
    engine = Engine(burst=1)
    runner = Runner(engine)
    runner.resume(0)
    requests = [Request(Key(0, n), PROMPT, Sampling(40, ()), n) for n in range(2)]
    runner.add(requests[:1])
    runner.step()
    runner.add(requests[1:])
    runner.cancel([Key(0, 0), Key(0, 1), Key(0, 7)])
    assert [(s.key.member, s.finish) for s in runner.step()] == [(0, None), (1, None)]
    assert engine.idle() and not runner
