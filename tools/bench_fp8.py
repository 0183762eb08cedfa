"""How much faster FP8 is than bfloat16 at the 7B shape, on one GPU.

    python tools/bench_fp8.py generation DIR    # rollout.fp8: tokens a second in the engine
    python tools/bench_fp8.py passes DIR        # model.fp8: forward and backward, with the head

The first to run writes the workload into DIR. `generation` times one step's requests. Their lengths
are drawn beforehand, so that both engines do the same work.
`passes` takes the first layers, since a whole 7B learner doesn't fit. The head, which is never in
FP8, is timed with fewer layers too, and the figure for all of them is worked out from both times.
"""

import argparse
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import tail_workload
import torch
from bench_long import PROMPT_TOKENS, TEMPERATURE, long_sample
from safetensors import safe_open

from megarl.cluster.layout import Layout
from megarl.cluster.world import World, join_world
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.load import load_config
from megarl.config.schema import Model
from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.engines.engine import Engine, Request, Sampling
from megarl.models import fp8
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec
from megarl.rollout.start import start_engine

ENGINE = [
    "model.dtype=bfloat16",
    "rollout.engine=vllm",
    "memory={kv_cache_gib: 8, engine_sleep: false}",  # more than the requests ever hold
]
LONGEST_RESPONSE = 4096
WARM_UP_TOKENS = 130
SAMPLES = 8  # which fill one pack of 16,384 tokens
SAMPLE_TOKENS = 2048
DEPTHS = (2, 6)
REPEATS = 7


def generation(workload: Path) -> None:
    rates = []
    for in_fp8 in (False, True):
        # vLLM keeps its memory until the process ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rates.append(process.submit(_generation_rate, workload, in_fp8).result())
        print(f"rollout.fp8={in_fp8}: {rates[-1]:,.0f} generated tokens/s", flush=True)
    print(f"FP8 generates {rates[1] / rates[0]:.2f}x as fast")


def _generation_rate(workload: Path, in_fp8: bool) -> float:
    with join_world() as world:
        return tokens_per_second(loaded_engine(workload, in_fp8, world))


def loaded_engine(workload: Path, in_fp8: bool, world: World) -> Engine:
    """The workload's engine with its weights, warmed up."""
    config = load_config(str(workload / "recipe.yaml"), [*ENGINE, f"rollout.fp8={in_fp8}"])
    spec = read_spec(workload / "model", config.max_sequence_tokens)
    engine = start_engine(config, spec, choose_backend(config.model, world.device), world)
    with safe_open(workload / "model/model.safetensors", "pt", "cuda") as weights:
        engine.load_weights({name: weights.get_tensor(name)} for name in weights.offset_keys())
    engine.wake()
    tokens_per_second(engine, seed=1, longest=WARM_UP_TOKENS)
    return engine


def tokens_per_second(engine: Engine, seed: int = 0, longest: int = LONGEST_RESPONSE) -> float:
    """The rate at which an idle engine generates one step of the workload."""
    random = np.random.default_rng(seed)
    stop_chance = len(tail_workload.EOS_IDS) / tail_workload.VOCAB
    start = time.perf_counter()
    for group in range(tail_workload.PROMPTS_PER_STEP):
        prompt = random.integers(tail_workload.VOCAB // 2, size=PROMPT_TOKENS, dtype=np.int32)
        for member in range(tail_workload.SAMPLES_PER_PROMPT):
            length = min(int(random.geometric(stop_chance)), longest)
            sampling = Sampling(length, stop_ids=(), temperature=TEMPERATURE)
            engine.submit(Request(Key(group, member), prompt, sampling, seed=member))
    tokens = 0
    while not engine.idle():
        tokens += sum(len(output.ids) for output in engine.step())
    return tokens / (time.perf_counter() - start)


def passes(workload: Path) -> None:
    whole = read_spec(workload / "model", 1)
    files = weight_files(workload / "model", whole)
    sample = long_sample(SAMPLE_TOKENS - PROMPT_TOKENS, whole.vocab)
    samples = [replace(sample, key=Key(group, 0)) for group in range(SAMPLES)]
    summaries = Summaries.of([Summary.of(sample) for sample in samples])

    with join_world() as world:
        backends = {
            in_fp8: choose_backend(Model(path="", fp8=in_fp8), world.device)
            for in_fp8 in (True, False)
        }
        from megarl.cluster.groups import form_groups
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        def seconds(layers: int, in_fp8: bool) -> float:
            gc.collect()
            spec = replace(whole, layers=layers)
            network = Network(spec, files, backends[in_fp8], groups, 1.0)
            actor = Actor(network, Algorithm(), Optimizer())
            budget = SAMPLES * SAMPLE_TOKENS
            packer = Packer(spec, groups, Algorithm(), budget, alignment=fp8.ALIGNMENT)
            (update,) = packer(samples, summaries, np.ones(SAMPLES)).updates
            times = []
            for _ in range(REPEATS):
                start = time.perf_counter()
                actor.compute_gradients(update)
                torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
            return statistics.median(times)

        with form_groups(world, Layout()) as groups:
            figures = []
            for in_fp8 in (False, True):
                layer, rest = np.polyfit(DEPTHS, [seconds(depth, in_fp8) for depth in DEPTHS], 1)
                figures.append(np.array([layer, whole.layers * layer + rest]))
                print(f"model.fp8={in_fp8}: {1000 * layer:.1f} ms a layer, {1000 * rest:.1f} else")
    in_layers, in_all = figures[0] / figures[1]
    print(f"FP8 is {in_layers:.2f}x as fast in a layer, and {in_all:.2f}x in the whole model")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    figures = {"generation": generation, "passes": passes}
    parser.add_argument("figure", choices=figures)
    parser.add_argument("workload", type=Path)
    args = parser.parse_args()
    if not (args.workload / "recipe.yaml").is_file():
        tail_workload.write(args.workload, "7B")
    figures[args.figure](args.workload)


if __name__ == "__main__":
    main()
