"""`bench_decode.py --sweep`: the fused products with many tiles, against cuBLAS.

Each time is that of a CUDA graph over more weights than the L2 cache holds. cuBLAS's is of the
product alone, with no norm, RoPE, activation or residual. The findings belong in `choose_tiles`.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product, starmap
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from megarl.errors import RunError
from megarl.kernels import decode_torch, decode_triton
from megarl.kernels.decode_tiles import (
    Card,
    Tiles,
    card_of,
    choose_tiles,
    padded_outputs,
    shared_bytes,
)
from megarl.kernels.decode_torch import Heads, Projection, Stream
from megarl.memory.workload import KV_BLOCK
from megarl.models.spec import ModelSpec

DTYPE = torch.bfloat16
ROTATED_BYTES = 2**28
LAYERS = 6
LISTED_TILES = 4
TOLERANCE = torch.finfo(DTYPE).eps


class Product(NamedTuple):
    """One of a layer's four."""

    call: Callable[..., Tensor]  # takes the module of kernels, a weight, and perhaps `tiles`
    weights: Tensor  # [copies, outputs, inputs]
    ragged: bool


def sweep(spec: ModelSpec, rows: int, device: torch.device) -> None:
    """Prints each product's best tiles, and then a whole layer's time with them."""
    card = card_of(device)
    products = _products(spec, rows, device)
    chosen = {}
    best = {}
    for name, (call, weights, ragged) in products.items():
        shape = weights.shape[1:]
        cublas = _microseconds(partial(torch.nn.functional.linear, weights[0, :rows]), weights)
        print(f"{name}, {rows} rows x {tuple(shape)}: cuBLAS {_rate(cublas, weights[0].nbytes)}")
        chosen[name] = choose_tiles(shape, rows, card, ragged)
        times = {}
        for tiles in _candidates(chosen[name], rows, card, ragged):
            _check(call, weights[0], tiles)
            times[tiles] = _microseconds(partial(call, decode_triton, tiles=tiles), weights)
        ranked = sorted(times, key=times.get)
        best[name] = ranked[0]
        for tiles in dict.fromkeys([*ranked[:LISTED_TILES], chosen[name]]):
            mark = " (chosen)" if tiles == chosen[name] else ""
            print(f"  {_rate(times[tiles], weights[0].nbytes)}  {tuple(tiles)}{mark}", flush=True)

    print("a layer without attention:")
    variants = {"chosen tiles": chosen, "best tiles": best}
    layer_bytes = sum(weights[0].nbytes for _, weights, _ in products.values())
    for label, tiles in variants.items():
        time = _microseconds(partial(_layer, products, tiles), range(LAYERS))
        print(f"  {_rate(time, layer_bytes)}  {label}", flush=True)


def _products(spec: ModelSpec, rows: int, device: torch.device) -> dict[str, Product]:
    draw = partial(torch.randn, dtype=DTYPE, device=device)

    def copies(outputs: int, inputs: int) -> Tensor:
        count = max(math.ceil(ROTATED_BYTES / (2 * outputs * inputs)), LAYERS)
        return draw(count, outputs, inputs).div_(inputs**0.5)

    def qkv(kernels: ModuleType, weight: Tensor, **tiles: Tiles) -> Tensor:
        projection = Projection(weight, bias, norm, spec.norm_eps)
        return kernels.attention_inputs(stream, projection, heads, **tiles)

    def gate_up(kernels: ModuleType, weight: Tensor, **tiles: Tiles) -> Tensor:
        return kernels.gated(stream, Projection(weight, None, norm, spec.norm_eps), **tiles)

    def add(x: Tensor, kernels: ModuleType, weight: Tensor, **tiles: Tiles) -> Tensor:
        return kernels.add_to_stream(stream, x, Projection(weight), **tiles).values

    size = spec.head_dim
    attended = draw(rows, spec.heads * size)
    qkv_weights = copies((spec.heads + 2 * spec.kv_heads) * size, spec.hidden)
    output_weights = copies(spec.hidden, spec.heads * size)
    embedded = Stream.of(draw(rows, spec.hidden))
    stream = decode_triton.add_to_stream(embedded, attended, Projection(output_weights[0]))
    norm = draw(spec.hidden)
    bias = draw(qkv_weights.shape[1]) if spec.qkv_bias else None
    cache = draw(rows, KV_BLOCK, spec.kv_heads, 2 * size).transpose(1, 2)
    slots = torch.arange(rows, device=device) * KV_BLOCK
    head_norms = [draw(size), draw(size)] if spec.qk_norm else []
    heads = Heads(draw(rows, size).float(), cache, slots, *head_norms)
    return {
        "qkv": Product(qkv, qkv_weights, ragged=spec.qk_norm),
        "output": Product(partial(add, attended), output_weights, ragged=True),
        "gate_up": Product(gate_up, copies(2 * spec.ffn, spec.hidden), ragged=False),
        "down": Product(partial(add, draw(rows, spec.ffn)), copies(spec.hidden, spec.ffn), True),
    }


def _candidates(chosen: Tiles, rows: int, card: Card, ragged: bool) -> list[Tiles]:
    """About twenty, since each takes half a second to compile."""
    widths = {16, 32, 64, chosen.outputs} | ({math.ceil(chosen.outputs / 2)} if ragged else set())
    candidates = {chosen}
    for tiles in starmap(Tiles, product(widths, (128, 256, 512, 1024), (3, 4))):
        fits = shared_bytes(tiles, rows) <= card.shared_bytes
        if fits and padded_outputs(tiles.outputs) * tiles.depth in (2**12, 2**13, 2**14):
            candidates.add(tiles)
    return sorted(candidates)


def _layer(products: dict[str, Product], tiles: dict[str, Tiles], index: int) -> None:
    for name, (call, weights, _) in products.items():
        call(decode_triton, weights[index], tiles=tiles[name])


def _check(call: Callable[..., Tensor], weight: Tensor, tiles: Tiles) -> None:
    expected = call(decode_torch, weight).float()
    error = (call(decode_triton, weight, tiles=tiles) - expected).norm() / expected.norm()
    if not error < TOLERANCE:
        raise RunError(f"With {tiles}, a product differs from torch's by {error:.1e}.")


def _microseconds(function: Callable, arguments: Tensor | range) -> float:
    """Of one call, when `function` takes each of `arguments` in turn."""

    def run() -> None:
        for argument in arguments:
            function(argument)

    torch.cuda.synchronize()  # the timer has a stream of its own
    return 1000 * do_bench_cudagraph(run, rep=10, return_mode="median") / len(arguments)


def _rate(microseconds: float, weight_bytes: int) -> str:
    return f"{microseconds:6.1f} us, {weight_bytes / microseconds / 1e6:.2f} TB/s"
