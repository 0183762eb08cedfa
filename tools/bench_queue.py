"""Measures how long replicas idle in one step, with fixed placement and with the queue of groups.

The queue and the runners are the real ones. The engines are simulated: each runs a fixed number of
requests at once, and adds a burst of tokens to each in a round. So time is counted in rounds, and
the figures are the same on any machine. A prompt's mean length is log-normal, as are its responses.

  idle    the share of replicas' rounds with no request at all, outside the tail
  empty   the share of their places without a request, outside the tail
  tail    the rounds since the response that ends last began
"""

import argparse
import math
import statistics
from typing import NamedTuple

import numpy as np

from megarl.config.schema import Rollout
from megarl.data.sample import Key
from megarl.engines.engine import Output, Request, Sampling
from megarl.rollout.ledger import new_groups
from megarl.rollout.placement import GroupQueue, replica_room
from megarl.rollout.runner import Runner

BURST = 64
GROUP = 8
MEDIAN_TOKENS = 1000
MAX_TOKENS = 8192
RESPONSE_SIGMA = 0.4


class Engine:
    """Runs the oldest `places` requests. A token here stands for a burst."""

    tokens_per_step = BURST

    def __init__(self, places: int) -> None:
        self._places = places
        self._left: dict[Key, int] = {}  # rounds
        self.running: list[Key] = []  # in the last round

    def submit(self, request: Request) -> None:
        self._left[request.key] = request.sampling.max_tokens

    def idle(self) -> bool:
        return not self._left

    def step(self) -> list[Output]:
        self.running = list(self._left)[: self._places]
        outputs = []
        for key in self.running:
            self._left[key] -= 1
            if not self._left[key]:
                del self._left[key]
                outputs.append(Output(key, [0], [0.0], "stop"))
        return outputs


class Figures(NamedTuple):
    rounds: float
    tail: float
    idle: float
    empty: float


def generate(lengths: np.ndarray, replicas: int, places: int, room: int | None) -> Figures:
    """Runs one step, in which `lengths` has the rounds of each group's responses."""
    engines = [Engine(places) for _ in range(replicas)]
    runners = [Runner(engine) for engine in engines]
    for runner in runners:
        runner.resume(0)
    queue = GroupQueue(replicas, room, whole=False)
    queue.add(new_groups(np.arange(len(lengths)), GROUP, MAX_TOKENS))

    running = []  # in each round, on each replica
    unfinished = lengths.size
    while unfinished:
        for group, _, _, first, end, replica in queue.place().tolist():
            runners[replica].add(
                Request(Key(group, i), np.zeros(1, np.int32), Sampling(lengths[group, i], ()), 0)
                for i in range(first, end)
            )
        for engine in engines:
            engine.running = []
        finished = [runner.step() for runner in runners]
        running.append([len(engine.running) for engine in engines])
        queue.finish(np.arange(replicas), np.array([len(samples) for samples in finished]))
        unfinished -= sum(map(len, finished))

    tail = min(lengths[sample.key] for samples in finished for sample in samples)
    before = np.array(running[:-tail] or [[places]])
    return Figures(len(running), tail, (before == 0).mean(), 1 - before.mean() / places)


def draw_lengths(seed: int, prompts: int, sigma: float) -> np.ndarray:
    random = np.random.default_rng(seed)
    medians = random.lognormal(math.log(MEDIAN_TOKENS), sigma, (prompts, 1))
    tokens = medians * random.lognormal(0, RESPONSE_SIGMA, (prompts, GROUP))
    return np.ceil(tokens.clip(1, MAX_TOKENS) / BURST).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=128, help=f"each with {GROUP} responses")
    parser.add_argument("--places", type=int, default=32, help="requests that an engine runs")
    parser.add_argument("--sigma", type=float, default=1.0, help="of the prompts' log-lengths")
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()

    room = replica_room(Rollout(vllm={"max_num_seqs": args.places}), args.replicas)
    steps = [draw_lengths(seed, args.prompts, args.sigma) for seed in range(args.seeds)]
    print(f"Means over {args.seeds} steps, and the worst in brackets.")
    for name, limit in (("fixed placement", None), ("the queue", room)):
        found = [generate(lengths, args.replicas, args.places, limit) for lengths in steps]
        mean = Figures(*(statistics.fmean(values) for values in zip(*found, strict=True)))
        worst = Figures(*(max(values) for values in zip(*found, strict=True)))
        print(
            f"{name:>15}: idle {mean.idle:.1%} ({worst.idle:.1%}), empty {mean.empty:.1%} "
            f"({worst.empty:.1%}), {mean.rounds:.0f} rounds with a tail of {mean.tail:.0f}"
        )


if __name__ == "__main__":
    main()
