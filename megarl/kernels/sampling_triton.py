"""Draws a token from each row of logits, with its log-prob, in one read of the logits.

A draw takes a block of the vocabulary by its mass, and then a token within it, each by the
Gumbel-max rule. That is exact, and needs noise for one block and not for every token.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _tempered(
    logits: tl.tensor, temperature: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of a row's logits, over the temperature. Masked ones are very low, but finite."""
    token = block * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(logits + token, token < VOCAB, float("-inf")).to(tl.float32)
    return tl.maximum(z * (1 / tl.where(temperature > 0, temperature, 1.0)), -1e30)


@triton.jit
def _gumbel(
    seed: tl.tensor, position: tl.tensor, LEVEL: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """COUNT Gumbel variates. LEVEL separates the noise for blocks from the noise for tokens."""
    index = tl.arange(0, COUNT).to(tl.uint32)
    zero = index * 0
    bits, _, _, _ = tl.philox(seed, index, zero + position.to(tl.uint32), zero + LEVEL, zero)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # An unlikely token wins by a tiny u, which 1 - u would round away.
    return -tl.log(tl.where(u < 1e-3, u * (1 + u / 2), -tl.log(1 - u)))


@triton.jit
def _mass_kernel(
    logits: tl.tensor, temperatures: tl.tensor, masses: tl.tensor, stride: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores one block's largest logit, and its sum of exp(logit - largest)."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    z = _tempered(logits + row * stride, tl.load(temperatures + row), block, VOCAB, BLOCK)
    top = tl.max(z, 0)
    tl.store(masses + row * 2 * BLOCKS + block, top)
    tl.store(masses + (row * 2 + 1) * BLOCKS + block, tl.sum(tl.exp(z - top), 0))


@triton.jit(do_not_specialize_on_alignment=["tokens", "logprobs"])
def _draw_kernel(
    logits: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    masses: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, stride: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Draws one row's block from the masses, and then its token from that block."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, BLOCKS)
    seed = tl.load(seeds + row)
    position = tl.load(positions + row)
    temperature = tl.load(temperatures + row)
    live = blocks * BLOCK < VOCAB
    tops = tl.load(masses + row * 2 * BLOCKS + blocks, live, -1e30)
    sums = tl.load(masses + (row * 2 + 1) * BLOCKS + blocks, live, 1.0)
    top = tl.max(tops, 0)
    noise = tl.log(sums) + _gumbel(seed, position, 0, BLOCKS)
    block = tl.argmax(tops - top + tl.where(temperature > 0, noise, 0.0), 0)

    z = _tempered(logits + row * stride, temperature, block, VOCAB, BLOCK) - top
    within = tl.argmax(z + tl.where(temperature > 0, _gumbel(seed, position, 1, BLOCK), 0.0), 0)
    picked = tl.sum(tl.where(tl.arange(0, BLOCK) == within, z, 0.0), 0)
    # The bound matters only for NaN logits, whose token must still be one that can be embedded.
    tl.store(tokens + row, tl.minimum(block * BLOCK + within, VOCAB - 1))
    tl.store(logprobs + row, picked - tl.log(tl.sum(sums * tl.exp(tops - top), 0)))


def draw(
    logits: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
) -> None:
    """Fills `tokens` and `logprobs` with a draw from each row.

    A row's seed and position decide its noise. A temperature of 0 is greedy.
    """
    rows, vocab = logits.shape
    stride = logits.stride(0)
    blocks = math.ceil(vocab / _BLOCK)
    padded_blocks = 1 << blocks.bit_length()  # a Triton range must be a power of two
    masses = logits.new_empty(rows, 2, padded_blocks, dtype=torch.float32)
    _mass_kernel[(rows, blocks)](logits, temperatures, masses, stride, vocab, _BLOCK, padded_blocks)
    _draw_kernel[(rows,)](
        logits, temperatures, seeds, positions, masses, tokens, logprobs, stride,
        vocab, _BLOCK, padded_blocks, num_warps=8,
    )  # fmt: skip
