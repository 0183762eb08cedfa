"""The speed of an update of a mixture of experts on one rank, and where its time goes.

    python tools/bench_experts.py [--backend torch] [--pack 16384]

The model has Qwen3-30B-A3B's widths and top 8, tied embeddings and random weights. Its samples
bring evenly random routes. No engine runs, and no file is read.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from megarl.cluster.layout import Layout
from megarl.cluster.world import join_world
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.schema import Model
from megarl.data.sample import ROUTES, Key, Sample, Summary, route_dtype
from megarl.data.summaries import Summaries
from megarl.models.backend import choose_backend
from megarl.models.families import family_of
from megarl.models.mixture import router_of
from megarl.models.spec import ModelSpec

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS = 128
RESPONSE_TOKENS = 1920
H100_TFLOPS = 989
TIMED_UPDATES = 3
KERNELS_SHOWN = 30


def random_samples(spec: ModelSpec, count: int) -> list[Sample]:
    router = router_of(spec)
    random = np.random.default_rng(0)
    tokens = PROMPT_TOKENS + RESPONSE_TOKENS
    samples = []
    for group in range(count):
        ids = random.integers(spec.vocab, size=tokens, dtype=np.int32)
        scores = random.random((tokens - 1, spec.layers, router.experts), np.float32)
        routes = scores.argsort(2)[..., : router.top_k].astype(route_dtype(router.experts))
        sample = Sample(
            Key(group, 0),
            prompt_ids=ids[:PROMPT_TOKENS],
            response_ids=ids[PROMPT_TOKENS:],
            logprobs=np.zeros(RESPONSE_TOKENS, np.float32),
            versions=np.zeros(RESPONSE_TOKENS, np.int32),
            inputs={ROUTES: routes},
        )
        samples.append(sample)
    return samples


def report(learn: Callable[[], object], tflop: float) -> None:
    """Times `learn`, which waits for the GPU at its end, and then profiles it."""
    learn()  # compiles the kernels
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(TIMED_UPDATES):
        began = time.perf_counter()
        learn()
        times.append(time.perf_counter() - began)
    seconds = statistics.median(times)
    print(
        f"{seconds:.3f} s an update, {tflop / seconds:.0f} TFLOP/s by active FLOPs, "
        f"{tflop / seconds / H100_TFLOPS:.1%} of an H100's peak, "
        f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        learn()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(
        f"{sum(kernel.self_device_time_total for kernel in kernels) / 1e3:9.1f} ms in all kernels"
    )
    for kernel in kernels[:KERNELS_SHOWN]:
        print(
            f"{kernel.self_device_time_total / 1e3:9.1f} ms {kernel.count:6} x {kernel.key[:110]}"
        )


def run(spec: ModelSpec, args: Any) -> None:
    with join_world() as world:
        backend = choose_backend(Model(path="", backend=args.backend), world.device)
        # Megatron may be imported only once the back end is chosen.
        from megarl.cluster.groups import form_groups
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        class RandomNetwork(Network):
            def load(self) -> None:
                for _, parameter in self.parameters:
                    mean = 1.0 if parameter.ndim == 1 else 0.0
                    parameter.detach().normal_(mean, 0.02)

        with form_groups(world, Layout()) as groups:
            network = RandomNetwork(spec, {}, backend, groups, 1.0, args.recompute, load=False)
            actor = Actor(network, Algorithm(), Optimizer())
            samples = random_samples(spec, args.samples)
            summaries = Summaries.of([Summary.of(sample) for sample in samples])
            packer = Packer(spec, groups, Algorithm(), args.pack)
            (update,) = packer(samples, summaries, np.ones(len(samples))).updates
            print(f"back end {backend.name}, {len(update.packs)} packs of up to {args.pack} tokens")
            tflop = actor.work_metrics([update])["perf/update_tflop"]
            report(lambda: actor.update(update, lr=1e-6), tflop)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backend", default="auto", choices=["auto", "te", "torch"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=64, help="of 2,048 tokens, in the update")
    parser.add_argument("--pack", type=int, default=16384, help="tokens in a micro-batch")
    parser.add_argument("--recompute", default="none", choices=["none", "selective", "full"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    config = CONFIG | {"num_hidden_layers": args.layers, "num_experts": args.experts}
    run(family_of(config).read(config, PROMPT_TOKENS + RESPONSE_TOKENS), args)


if __name__ == "__main__":
    main()
