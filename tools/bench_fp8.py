"""How much faster FP8 is than bfloat16 at the 7B shape, on one GPU.

    python tools/bench_fp8.py generation DIR    # rollout.fp8: tokens a second in whole steps
    python tools/bench_fp8.py passes DIR        # model.fp8: forward and backward, with the head

The first to run writes the workload into DIR. `generation` trains adapters, so that 7B fits.
`passes` takes the first layers, since a whole 7B learner doesn't: the head, which is never in FP8,
is timed with fewer layers too, and the figure for all of them is worked out from the two times.
"""

import argparse
import gc
import statistics
import time
from dataclasses import replace
from pathlib import Path

import bench_step
import numpy as np
import tail_workload
import torch
from bench_long import PROMPT_TOKENS, long_sample

from megarl.cluster.layout import Layout
from megarl.cluster.world import join_world
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.schema import Model
from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.models import fp8
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec

STEPS = 3  # the first warms up
SAMPLES = 8  # which fill one pack of 16,384 tokens
SAMPLE_TOKENS = 2048
DEPTHS = (2, 6)
REPEATS = 7


def generation(workload: Path) -> None:
    (workload / "bench").mkdir(exist_ok=True)
    rates = []
    for setting in ("rollout.fp8=false", "rollout.fp8=true"):
        bench_step.run("megarl", workload, STEPS, [setting])
        rates.append(bench_step.summarize(workload / "bench/megarl.jsonl")["generated tokens/s"])
        print(f"{setting}: {rates[-1]:,.0f} generated tokens/s", flush=True)
    print(f"FP8 generates {rates[1] / rates[0]:.2f}x as fast")


def passes(workload: Path) -> None:
    whole = read_spec(workload / "model", 1)
    files = weight_files(workload / "model", whole)
    sample = long_sample(SAMPLE_TOKENS - PROMPT_TOKENS, whole.vocab)
    samples = [replace(sample, key=Key(group, 0)) for group in range(SAMPLES)]
    summaries = Summaries.of([Summary.of(sample) for sample in samples])

    with join_world() as world:
        backend = choose_backend(Model(path="", fp8=True), world.device)
        from megarl.cluster.groups import form_groups
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        def seconds(layers: int, in_fp8: bool) -> float:
            gc.collect()
            spec = replace(whole, layers=layers)
            network = Network(spec, files, replace(backend, fp8=in_fp8), groups, 1.0)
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
        tail_workload.write(args.workload, "7B", lora_rank=32)
    figures[args.figure](args.workload)


if __name__ == "__main__":
    main()
