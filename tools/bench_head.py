"""The fused head beside bare cuBLAS, Liger and verl: python tools/bench_head.py [--json FILE]

16,384 tokens in bf16 at temperature 0.6. Each contender computes log-probs and entropies, and
then both gradients of a weighted sum of the log-probs. They take turns, so that all meet the
same clocks and heat. A peer that isn't installed is left out, with a note.

The cases with a teacher, which is twice as wide, compare with a floor that has its product too.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megarl.kernels.head import Head, Scores
from megarl.kernels.head_torch import Factors

TOKENS = 16_384
TEMPERATURE = 0.6
ROUNDS = 3
WARM_UP_SECONDS = 0.1
CHECKED_ROWS = slice(None, None, 16)  # those compared with float64
COLUMNS = {"forward ms": False, "with backward ms": True}
SHAPES = [(1536, 151_936), (3584, 152_064)]  # hidden size and vocabulary
FLOOR = "cuBLAS floor"
TEACHER_FLOOR = "cuBLAS floor, teacher"
Contender = Callable[[bool], Tensor | None]  # with backward or not; returns its log-probs


def contenders(hidden: Tensor, weight: Tensor, targets: Tensor) -> dict[str, Contender]:
    """Each implementation of the head that is installed, by name."""
    slopes = torch.randn(TOKENS, device="cuda")
    weight_grad = torch.zeros_like(weight, dtype=torch.float32)

    def floor(backward: bool) -> None:
        logits = hidden @ weight.T
        if backward:
            torch.matmul(logits, weight)
            torch.matmul(logits.T, hidden)

    teacher = Factors(hidden.roll(1, 0).repeat(1, 2), weight.roll(1, 0).repeat(1, 2) / 2)

    def teacher_floor(backward: bool) -> None:
        torch.matmul(teacher.hidden, teacher.weight.T)
        floor(backward)

    def ours(
        entropy: float = 0.0, reference: Factors | None = None, estimator: str = "exact"
    ) -> Contender:
        head = Head(weight, TEMPERATURE, estimator)
        ids = targets.int()

        def loss(scores: Scores, rows: slice) -> Tensor:
            return (slopes[rows] * (scores.logprobs + entropy * scores.entropy + scores.kl)).sum()

        def run(backward: bool) -> Tensor:
            if backward:
                return head.backward(hidden, ids, loss, weight_grad, reference)
            return head.score(hidden, ids, reference).logprobs

        return run

    def peer(logprobs_of: Callable[[Tensor, Tensor], Tensor]) -> Contender:
        def run(backward: bool) -> Tensor:
            leaves = [x.detach().requires_grad_(backward) for x in (hidden, weight)]
            logprobs = logprobs_of(*leaves)
            if backward:
                logprobs.backward(slopes.to(logprobs.dtype))
            return logprobs

        return run

    runs: dict[str, Contender] = {FLOOR: floor, "megarl": ours()}
    runs["megarl, entropy bonus"] = ours(entropy=0.01)
    runs["megarl, exact KL"] = ours(reference=Factors(hidden.roll(1, 0), weight.roll(1, 0)))
    runs[TEACHER_FLOOR] = teacher_floor
    runs["megarl, teacher"] = ours(reference=teacher)
    runs["megarl, teacher, forward"] = ours(reference=teacher, estimator="forward_kl")
    try:
        from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import (
            LigerFusedScaledCrossEntropySM90Function as Liger,
        )

        def liger_logprobs(hidden: Tensor, weight: Tensor) -> Tensor:
            return -Liger.apply(hidden, weight, targets, TEMPERATURE, -100, 1, True)[0]

        runs["Liger"] = peer(liger_logprobs)
    except ImportError as error:
        print(f"Liger's Hopper kernel is left out: {error}")
    try:
        from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

        def verl_logprobs(hidden: Tensor, weight: Tensor) -> Tensor:
            return linear_cross_entropy(hidden, weight, targets, TEMPERATURE)[0]

        runs["verl"] = peer(verl_logprobs)
    except ImportError as error:
        print(f"verl's kernel is left out: {error}")
    return runs


def milliseconds(run: Contender, backward: bool) -> float:
    """The time of one call, after a warm-up: a card is faster until it reaches its power limit."""
    calls = 0
    began = time.perf_counter()
    while time.perf_counter() - began < WARM_UP_SECONDS:
        run(backward)
        torch.cuda.synchronize()
        calls += 1
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    run(backward)  # so that the GPU is already busy, as it is in training
    start.record()
    for _ in range(calls):
        run(backward)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def measure(width: int, vocab: int) -> dict[str, dict[str, float]]:
    """Each contender's memory, error and times at one shape."""
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, width, device="cuda").bfloat16()
    weight = (torch.randn(vocab, width, device="cuda") * 2 / width**0.5).bfloat16()
    targets = torch.randint(vocab, (TOKENS,), device="cuda")
    exact = (hidden[CHECKED_ROWS].double() @ weight.double().T / TEMPERATURE).log_softmax(1)
    exact = exact.gather(1, targets[CHECKED_ROWS, None])[:, 0]

    runs = contenders(hidden, weight, targets)
    results = {}
    for name, run in runs.items():
        logprobs = run(False)
        run(True)
        torch.cuda.reset_peak_memory_stats()
        # The gradients don't count. megarl's for the weight is allocated already.
        before = torch.cuda.memory_allocated() + hidden.nbytes
        if not name.startswith("megarl"):
            before += weight.nbytes
        run(True)
        results[name] = {"GiB": (torch.cuda.max_memory_allocated() - before) / 2**30}
        if logprobs is not None:
            results[name]["error"] = (logprobs[CHECKED_ROWS] - exact).abs().max().item()
    for column, backward in COLUMNS.items():
        rounds = [[milliseconds(run, backward) for run in runs.values()] for _ in range(ROUNDS)]
        for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
            results[name][column] = statistics.median(times)
    return results


def print_table(results: dict[str, dict[str, float]]) -> None:
    for name, figures in results.items():
        floor = results[TEACHER_FLOOR if "teacher" in name else FLOOR]
        times = [
            f"{column} {figures[column]:6.1f} ({figures[column] / floor[column]:.2f}x)"
            for column in COLUMNS
        ]
        error = f"error {figures['error']:.1e}" if "error" in figures else ""
        print(f"{name:24}", *times, f"{figures['GiB']:.2f} GiB", error, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    everything = {}
    for width, vocab in SHAPES:
        title = f"hidden {width}, vocabulary {vocab:,}"
        everything[title] = measure(width, vocab)
        print(f"\n{torch.cuda.get_device_name()}, {title}")
        print_table(everything[title])
    if args.json:
        args.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
