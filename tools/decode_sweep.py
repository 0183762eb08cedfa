"""`bench_decode.py --sweep`: the products of a decoding step with many tiles, against cuBLAS.

Each time is that of a CUDA graph over more weights than the L2 cache holds. cuBLAS's lacks the
activation, and ours the sum of the terms. The findings belong in `choose_tiles`.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from types import ModuleType

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from megarl.errors import RunError
from megarl.kernels import decode_products_triton, decode_torch
from megarl.kernels.decode_tiles import Card, Tiles, card_of, choose_tiles, divided, shared_bytes
from megarl.kernels.decode_torch import Linear, Rows
from megarl.models.spec import ModelSpec

DTYPE = torch.bfloat16
ROTATED_BYTES = 2**28
LISTED_TILES = 4
TOLERANCE = torch.finfo(DTYPE).eps


def sweep(spec: ModelSpec, rows: int, device: torch.device) -> None:
    """Prints the best tiles for each of a layer's four products."""
    shapes = {
        "qkv": ((spec.heads + 2 * spec.kv_heads) * spec.head_dim, spec.hidden),
        "output": (spec.hidden, spec.heads * spec.head_dim),
        "gate_up": (2 * spec.ffn, spec.hidden),
        "down": (spec.hidden, spec.ffn),
    }
    for name, (outputs, inputs) in shapes.items():
        copies = math.ceil(ROTATED_BYTES / (DTYPE.itemsize * outputs * inputs)) + 1
        weights = torch.randn(copies, outputs, inputs, dtype=DTYPE, device=device) / inputs**0.5
        x = torch.randn(rows, inputs, dtype=DTYPE, device=device)
        cublas = _microseconds(partial(torch.nn.functional.linear, x), weights)
        print(f"{name}, {rows} rows x {outputs, inputs}: cuBLAS {_rate(cublas, weights[0])}")
        _print_best(x, weights, is_gated=name == "gate_up")


def _print_best(x: Tensor, weights: Tensor, is_gated: bool) -> None:
    def multiply(kernels: ModuleType, weight: Tensor, **tiles: Tiles) -> Tensor:
        if is_gated:
            return kernels.gated(Rows(x), Linear(weight), DTYPE, **tiles)[None]
        return kernels.project(Rows(x), Linear(weight), **tiles)

    card = card_of(x.device)
    chosen = choose_tiles(weights[0], len(x), card, is_gated)
    expected = multiply(decode_torch, weights[0]).float().sum(0)
    times = {}
    for tiles in _candidates(chosen, weights[0], len(x), card, is_gated):
        ours = partial(multiply, decode_products_triton, tiles=tiles)
        error = (ours(weights[0]).sum(0) - expected).norm() / expected.norm()
        if not error < TOLERANCE:
            raise RunError(f"With {tiles}, a product differs from torch's by {error:.1e}.")
        times[tiles] = _microseconds(ours, weights)
    for tiles in dict.fromkeys([*sorted(times, key=times.get)[:LISTED_TILES], chosen]):
        mark = " (chosen)" if tiles == chosen else ""
        print(f"  {_rate(times[tiles], weights[0])}  {tuple(tiles)}{mark}", flush=True)


def _candidates(chosen: Tiles, weight: Tensor, rows: int, card: Card, is_gated: bool) -> set[Tiles]:
    """A dozen or two, since each takes half a second to compile."""
    candidates = {chosen}
    for outputs, depth, stages, waves in product((64, 128), (64, 128), (3, 4, 6), (1, 2)):
        tiles = Tiles(chosen.rows, outputs, depth, stages, span=weight.shape[1])
        if not is_gated:
            tiles = divided(tiles, weight, rows, waves * card.multiprocessors)
        if shared_bytes(tiles, weight.itemsize, is_gated) <= card.shared_bytes:
            candidates.add(tiles)
    return candidates


def _microseconds(function: Callable[[Tensor], Tensor], weights: Tensor) -> float:
    """Of one call, when `function` takes each of `weights` in turn."""

    def run() -> None:
        for weight in weights:
            function(weight)

    torch.cuda.synchronize()  # the timer has a stream of its own
    return 1000 * do_bench_cudagraph(run, rep=10, return_mode="median") / len(weights)


def _rate(microseconds: float, weight: Tensor) -> str:
    return f"{microseconds:6.1f} us, {weight.nbytes / microseconds / 1e6:.2f} TB/s"
