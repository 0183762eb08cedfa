"""An update on one long response: megarl beside transformers with Liger.

    python tools/tail_workload.py DIR
    python tools/bench_long.py DIR/model [--backend torch]

Both keep fp32 master weights, compute in bf16 and step a fused AdamW. The peer has Liger's layers
and its Hopper head, and SDPA. Memory is the peak of all that torch has allocated.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from megarl.cluster.layout import Layout
from megarl.cluster.world import join_world
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.schema import Model
from megarl.data.sample import Key, Sample, Summary
from megarl.data.summaries import Summaries
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec

PROMPT_TOKENS = 256
TEMPERATURE = 0.6
LR = 1e-6
Learner = Callable[[Sample], object]


def long_sample(tokens: int, vocab: int) -> Sample:
    ids = np.random.default_rng(0).integers(vocab, size=PROMPT_TOKENS + tokens, dtype=np.int32)
    logprobs = np.zeros(tokens, np.float32)
    versions = np.zeros(tokens, np.int32)
    return Sample(Key(0, 0), ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], logprobs, versions)


def peer(folder: Path, recompute: bool) -> Learner:
    """An update by transformers with Liger."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as FusedHead,
    )
    from liger_kernel.transformers import AutoLigerKernelForCausalLM

    model = AutoLigerKernelForCausalLM.from_pretrained(folder).cuda().float().train()
    if recompute:
        model.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def learn(sample: Sample) -> None:
        ids = torch.from_numpy(np.append(sample.prompt_ids, sample.response_ids)).cuda().long()
        adam.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.model(ids[None, :-1], use_cache=False).last_hidden_state
        rows = hidden[0, PROMPT_TOKENS - 1 :].bfloat16()
        weight = model.lm_head.weight.bfloat16()
        FusedHead.apply(rows, weight, ids[PROMPT_TOKENS:], TEMPERATURE).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()

    return learn


def report(name: str, learn: Learner, sample: Sample) -> None:
    """Prints the median time of three updates after a first one, and the peak memory."""
    seconds = []
    try:
        for _ in range(4):
            torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            learn(sample)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
        peak = torch.cuda.max_memory_allocated() / 2**30
        result = f"{statistics.median(seconds[1:]):.2f} s, {peak:.1f} GiB"
    except torch.OutOfMemoryError:
        result = "out of memory"
    print(f"{name}, {len(sample.response_ids)} tokens: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--backend", default="auto", choices=["auto", "te", "torch"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    spec = read_spec(args.model, 1)
    with join_world() as world:
        backend = choose_backend(Model(path="", backend=args.backend), world.device)
        from megarl.cluster.groups import form_groups
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        with form_groups(world, Layout()) as groups:

            def ours(recompute: bool) -> Learner:
                files = weight_files(args.model, spec)
                pack = Packer(spec, groups, Algorithm(), 1)
                network = Network(
                    spec, files, backend, groups, TEMPERATURE, "full" if recompute else "none"
                )
                actor = Actor(network, Algorithm(), Optimizer())

                def learn(sample: Sample) -> object:
                    packed = pack([sample], Summaries.of([Summary.of(sample)]), np.ones(1))
                    return actor.update(packed.updates[0], LR)

                return learn

            makers = {f"megarl ({backend.name})": ours, "transformers": partial(peer, args.model)}
            for name, make in makers.items():
                for recompute in (True, False):
                    learn = make(recompute)
                    label = f"{name} with recompute" if recompute else name
                    for tokens in (8192, 16384, 24576):
                        report(label, learn, long_sample(tokens, spec.vocab))
                    del learn
                    gc.collect()
                    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
