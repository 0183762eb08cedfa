"""Measures the busiest rank's host work in a synchronous, colocated GRPO step, at many sizes.

It runs rank 0's real code, which is every rank's work and the logs: the rollout manager and its
rounds, gathering, advantages, planning, delivery, packing and metrics. Simulated are the engine,
the tokenizer, the reward function, the models' passes, the other ranks and the network. What other
ranks would send is made off the clock, and copying and decoding it is on the clock.

Times are CPU time, the median of several steps.
"""

import argparse
import contextlib
import gc
import io
import json
import pickle
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from megarl.cluster.layout import Layout
from megarl.cluster.world import World
from megarl.config.load import validate
from megarl.data.prompts import Prompt
from megarl.data.row import Row
from megarl.data.sample import Key, Sample
from megarl.data.summaries import Rows, Summaries
from megarl.engines.engine import Output, Request
from megarl.job import Job
from megarl.models.spec import ModelSpec, read_spec
from megarl.monitor.monitor import Monitor
from megarl.monitor.pace import WorkClock
from megarl.rewards.score import Score
from megarl.rollout import manager
from megarl.rollout.fleet import Colocated
from megarl.rollout.ledger import PART
from megarl.rollout.scheduler import HEADER
from megarl.trainer import Trainer
from megarl.training.estimator import Estimator
from megarl.training.packer import Packer

TOKENS_PER_SECOND = 11_900  # of one GPU, over a whole step
RESPONSE_TOKENS = 2048  # the mean of lengths that are uniform
PROMPT_TOKENS = 200
GROUP = 8
BURST = 64  # tokens in a round
PACK_TOKENS = 16_384
MODEL = {  # the sizes of Qwen2.5-1.5B
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
    "eos_token_id": 1,
}


class Clock:
    """CPU seconds by part, less those of the simulation."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self._part = "simulation"
        self._since = time.process_time()

    @contextlib.contextmanager
    def on(self, part: str) -> Iterator[None]:
        outer = self._switch(part)
        yield
        self._switch(outer)

    def _switch(self, part: str) -> str:
        now = time.process_time()
        self.seconds[self._part] += now - self._since
        self._since = now
        outer, self._part = self._part, part
        return outer


class Step:
    """All ranks' samples of one step. A rank generates an equal run of them, as in a real one."""

    def __init__(self, number: int, ranks: int, each: int) -> None:
        random = np.random.default_rng(number)
        count = ranks * each
        self.ranks = ranks
        self.each = each
        self.first_group = (number - 1) * count // GROUP
        self.lengths = random.integers(1, 2 * RESPONSE_TOKENS, count)
        self.rewards = random.integers(0, 2, count).astype(float)
        self.rounds = (self.lengths - 1) // BURST  # in which each is finished and scored
        self.round = -1

    def place(self, key: Key) -> int:
        return (key.group - self.first_group) * GROUP + key.member

    def headers(self) -> Rows:
        """What each rank reports of this round."""
        finishes = (self.rounds == self.round).reshape(self.ranks, -1)
        headers = np.zeros(self.ranks, HEADER)
        counts = headers["counts"]
        counts["replica"] = np.arange(self.ranks)
        counts["generated"] = counts["scored"] = finishes.sum(1)
        counts["tokens"] = (finishes * self.lengths.reshape(self.ranks, -1)).sum(1)
        has_ended = self.rounds.reshape(self.ranks, -1, GROUP).max(2) <= self.round
        headers["parts"] = has_ended.sum(1)
        return headers

    def parts(self) -> Rows:
        """All the groups, which the ranks report in the last round."""
        groups = np.arange(len(self.lengths) // GROUP)
        parts = np.zeros(len(groups), PART)
        parts["id"] = self.first_group + groups
        parts["scored"] = parts["rewarded"] = GROUP
        parts["reward"] = self.rewards.reshape(-1, GROUP).sum(1)
        return parts

    def summaries(self, own: Rows) -> Rows:
        """The rows of all samples, like rank 0's `own`."""
        rows = np.tile(own, self.ranks)
        rows["group"] = self.first_group + np.arange(len(rows)) // GROUP
        rows["prompt"] = rows["group"]
        rows["response_tokens"] = self.lengths
        rows["reward"] = rows["extras"][:, 0] = self.rewards
        return rows

    def sample(self, key: Key) -> Sample:
        ids = np.ones(self.lengths[self.place(key)], np.int32)
        prompt = np.ones(PROMPT_TOKENS, np.int32)
        return Sample(key, prompt, ids, -ids.astype(np.float32), ids.copy(), "stop")


@dataclass
class Simulation:
    """What the stand-ins share."""

    step: Step
    clock: Clock = field(default_factory=Clock)
    stacks: list[Rows] = field(default_factory=list)  # the results of the next collectives
    blocks: Rows = field(init=False)  # and of the present one, as each rank's bytes
    parcels: list[Any] = field(default_factory=list)  # what each rank sends in the next exchange
    buffers: list[Rows] = field(default_factory=list)  # and that as it arrives

    def off_clock(self) -> contextlib.AbstractContextManager[None]:
        return self.clock.on("simulation")


@dataclass(frozen=True)
class SimulatedWorld(World):
    """Rank 0 of a world whose other ranks follow the step, or else say what rank 0 says."""

    simulation: Simulation = field(kw_only=True)

    def barrier(self) -> None:
        pass

    def broadcast(self, value: Any) -> Any:
        return pickle.loads(pickle.dumps(value))

    def stack(self, array: Rows) -> Rows:
        simulation = self.simulation
        with simulation.off_clock():
            if simulation.stacks:
                whole = simulation.stacks.pop(0)
            elif array.dtype == HEADER:
                whole = simulation.step.headers()[:, None]
            else:
                whole = array[None].repeat(self.size, 0)
            simulation.blocks = whole.reshape(-1).view(np.uint8).reshape(self.size, -1)
        return super().stack(array)

    def _shift(self, sent: Rows, received: Rows, distance: int) -> None:
        received[:] = self.simulation.blocks[distance : distance + len(received)]

    def join(self, rows: Rows, counts: Rows | None = None) -> Rows:
        simulation = self.simulation
        with simulation.off_clock():
            if rows.dtype == PART:
                simulation.stacks = [simulation.step.parts()]
            elif len(rows) and "member" in (rows.dtype.names or ()):
                simulation.stacks = [np.full(self.size, len(rows)), simulation.step.summaries(rows)]
        return super().join(rows, counts)

    def exchange(self, outgoing: Sequence[Any]) -> list[Any]:
        simulation = self.simulation
        with simulation.off_clock():
            parcels = simulation.parcels or [outgoing[0]] * self.size
            simulation.parcels = []
            pickles = [pickle.dumps(parcel) if parcel else b"" for parcel in parcels]
            sizes = np.array([len(data) for data in pickles])
            simulation.buffers = [sizes, np.frombuffer(b"".join(pickles), np.uint8)]
        return super().exchange(outgoing)

    def _all_to_all(self, received: Rows, *_: Rows) -> None:
        received[:] = self.simulation.buffers.pop(0)


class SimulatedPacker(Packer):
    """Has the other ranks send the samples that the real plan gives to rank 0."""

    def _deliver(self, held: Sequence[Sample], summaries: Summaries, owners: Rows) -> Any:
        simulation = self.groups.world.simulation
        step = simulation.step
        with simulation.off_clock():
            simulation.parcels = [[] for _ in range(step.ranks)]
            for place in np.flatnonzero(owners == 0):
                simulation.parcels[place // step.each].append(step.sample(summaries[place].key))
        return super()._deliver(held, summaries, owners)


class Engine:
    """Finishes each request in the round that the step has set for it."""

    tokens_per_step = BURST

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._keys: list[Key] = []

    def load_weights(self, *_: object) -> None:
        pass

    def submit(self, request: Request) -> None:
        self._keys.append(request.key)

    def idle(self) -> bool:
        return not self._keys

    def step(self) -> list[Output]:
        step = self._simulation.step
        with self._simulation.off_clock():
            due = [key for key in self._keys if step.rounds[step.place(key)] == step.round + 1]
            self._keys = [key for key in self._keys if key not in due]
            lengths = [step.lengths[step.place(key)] for key in due]
            pairs = zip(due, lengths, strict=True)
            return [Output(key, [1] * length, [-1.0] * length, "stop") for key, length in pairs]


class Pool:
    """Scores at once. Each round asks it once, so it counts the rounds."""

    size = 1
    seconds = 0.0

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._scores: dict[int, list[Score]] = {}

    def submit(self, key: int, task: object) -> None:
        self._scores[key] = [Score(1.0, {"acc": 1.0})]

    def ready(self, seconds: float) -> dict[int, list[Score]]:
        self._simulation.step.round += 1
        scores, self._scores = self._scores, {}
        return scores


def make_trainer(simulation: Simulation, spec: ModelSpec, steps: int, folder: Path) -> Trainer:
    """A `Trainer` that has all but its models."""
    ranks = simulation.step.ranks
    prompts = ranks * simulation.step.each // GROUP
    config = validate(
        {
            "model": {"path": "none"},
            "rollout": {"prompts_per_step": prompts, "samples_per_prompt": GROUP},
            "run": {"dir": str(folder), "steps": steps},
        }
    )
    world = SimulatedWorld(0, ranks, torch.device("cpu"), None, simulation=simulation)
    layout = Layout(ranks)
    prompt = Prompt(Row("?", "made", "1", {}, "a row"), np.ones(PROMPT_TOKENS, np.int32))
    decoders = dict.fromkeys(("decode", "decode_prompt", "decode_response"), lambda ids: "text")
    tokenizer = SimpleNamespace(stop_ids=(), **decoders)
    job = Job(config, layout, folder, spec, {}, tokenizer, [prompt] * (prompts * steps), [], [], [])

    folder.mkdir()
    trainer = Trainer.__new__(Trainer)
    trainer.config = config
    trainer.world = world
    trainer.monitor = Monitor(job, config, world, logged=0)
    trainer.fleet = Colocated(Engine(simulation), world, config.rollout)
    with mock.patch.object(manager, "start_rewards", return_value=Pool(simulation)):
        trainer.rollouts = manager.RolloutManager(job, trainer.fleet, world, trainer.monitor)
    trainer.rollouts.load_weights([], 0)
    alone = SimpleNamespace(rank=lambda: 0)
    places = {"dp_rank": 0, "dp_ranks": list(range(ranks)), "pp_ranks": [0] * ranks}
    trainer.groups = SimpleNamespace(world=world, layout=layout, cp=alone, **places)
    trainer.packer = SimulatedPacker(spec, trainer.groups, config.algorithm, PACK_TOKENS)
    trainer.roles = SimpleNamespace(estimator=Estimator(config.algorithm))
    trainer.stages = SimpleNamespace(clipped=[])
    return trainer


def run_step(trainer: Trainer, simulation: Simulation, number: int) -> None:
    """The calls of `megarl.loop`, without those that only concern the GPU."""
    clock = simulation.clock
    monitor = trainer.monitor
    with clock.on("rounds"):
        monitor.begin(number)
        rollouts = trainer.rollouts.samples(number, trainer.config.rollout.stages[0])
    with clock.on("packing"):
        batch = trainer.pack(rollouts)
    assert len(batch.lengths) == len(simulation.step.lengths) and batch.updates[0].packs
    paces = [
        [WorkClock().take(kind, rank, rank) for kind in ("engine", "trainer")]
        for rank in range(trainer.world.size)
    ]
    with clock.on("logs"):
        estimate = trainer.roles.estimator(batch, 0.0)
        monitor.add(estimate.metrics)
        monitor.histogram("advantage", estimate.advantages)
        simulation.parcels = paces  # which only the first step sends
        monitor.add_paces(paces[0])
        simulation.parcels = []
        monitor.end()


def measure(ranks: int, each: int, steps: int) -> dict[str, float]:
    """The median seconds of each part and of all, over `steps` steps after a first."""
    records = []
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        spec = read_spec(folder, PROMPT_TOKENS + 2 * RESPONSE_TOKENS)
        simulation = Simulation(Step(1, ranks, each))
        trainer = make_trainer(simulation, spec, 1 + steps, folder / "run")
        gc.collect()
        gc.freeze()  # as the trainer does
        for number in range(1, steps + 2):
            simulation.step = Step(number, ranks, each)
            simulation.clock = Clock()
            run_step(trainer, simulation, number)
            seconds = simulation.clock.seconds
            del seconds["simulation"]
            records.append({**seconds, "host": sum(seconds.values())})
        trainer.monitor.close()
    return {part: statistics.median(each[part] for each in records[1:]) for part in records[0]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 2048])
    parser.add_argument("--samples", type=int, default=64, help="for each rank")
    parser.add_argument("--steps", type=int, default=5, help="that are measured")
    parser.add_argument("--json", action="store_true", help="print the figures alone, as a list")
    args = parser.parse_args()
    if args.samples % GROUP or not GROUP <= args.samples <= 640:
        parser.error(f"--samples must be a multiple of {GROUP}, up to 640")
    if min(args.ranks) < 2 or args.steps < 1:
        parser.error("--ranks must be 2 or more, and --steps 1 or more")

    step_seconds = args.samples * RESPONSE_TOKENS / TOKENS_PER_SECOND
    print(__doc__, file=sys.stderr if args.json else sys.stdout)
    results = []
    for ranks in args.ranks:
        seconds = measure(ranks, args.samples, args.steps)
        host = seconds.pop("host")
        samples = ranks * args.samples
        results.append({"ranks": ranks, "samples": samples, "host_s": host, "step_s": step_seconds})
        if not args.json:
            parts = ", ".join(f"{part} {value:.3f}" for part, value in seconds.items())
            print(
                f"{ranks:5} ranks, {samples:9,} samples: {host:.3f} s, which is "
                f"{host / step_seconds:.2%} of {step_seconds:.1f} s ({parts})",
                flush=True,
            )
    if args.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
