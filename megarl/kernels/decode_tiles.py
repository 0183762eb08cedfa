"""How a product with few rows is divided over a GPU.

Its time is that of reading the weights. So all programs should be resident at once, with equal
shares and many loads in flight. The rule here is reasoned, and not yet measured:
`tools/bench_decode.py --sweep` times it against other tiles.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

_NARROWEST = 16  # the tensor cores' tile
_WIDEST = 64
_SHALLOWEST = 128
_STAGE_WEIGHTS = 8192  # numbers that a program loads in one step of its loop
_MOST_STAGES = 6
_PREFETCHED_WEIGHTS = 4 * 2**20  # a few microseconds of reading, and a small part of the L2 cache


class Card(NamedTuple):
    """What the tiles depend on."""

    multiprocessors: int
    shared_bytes: int  # that one program may have
    overlaps: bool  # it can launch a kernel before the last has ended, as from Hopper on


class Tiles(NamedTuple):
    """The settings of one launch."""

    outputs: int  # rows of the weight for each program
    depth: int  # inputs in one step of its loop. Its warps divide them
    stages: int  # steps whose loads are in flight, plus one
    overlap: bool = False  # it starts while the kernel before it still runs
    prefetch: int = 0  # weights of each row that it asks for meanwhile
    early: bool = False  # the next kernel may start at once, and not only after this one's loop

    @property
    def warps(self) -> int:
        """Each thread must load 4 bytes of the norm in a step, or Triton won't pipeline that."""
        return min(self.depth // 64, 4)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(multiprocessors=4, shared_bytes=2**16, overlaps=False)
    card: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack a field
    return Card(card.multi_processor_count, card.shared_memory_per_block_optin, card.major >= 9)


def padded_rows(rows: int) -> int:
    """The rows that a kernel computes."""
    return max(triton.next_power_of_2(rows), 8)


def padded_outputs(outputs: int) -> int:
    """The outputs that a program computes."""
    return max(triton.next_power_of_2(outputs), _NARROWEST)


def stage_bytes(outputs: int, depth: int, rows: int) -> int:
    """The shared memory of one step: its weights, its inputs and their norm, in bfloat16."""
    return 2 * depth * (padded_outputs(outputs) + padded_rows(rows) + 1)


def choose_tiles(weight: torch.Size, rows: int, card: Card, ragged: bool = False) -> Tiles:
    """Only a `ragged` kernel can take a number of outputs that is no power of two."""
    all_outputs, inputs = weight
    share = math.ceil(all_outputs / card.multiprocessors)
    if not ragged:
        share = padded_outputs(2 ** round(math.log2(share)))
    outputs = min(share, _WIDEST)
    resident = math.ceil(all_outputs / outputs / card.multiprocessors)
    # A quarter is left, for the first programs of the next kernel.
    room = card.shared_bytes * 3 // 4 // resident
    depth = _STAGE_WEIGHTS // padded_outputs(outputs)
    while depth > _SHALLOWEST and (depth > inputs or 3 * stage_bytes(outputs, depth, rows) > room):
        depth //= 2
    in_flight = min(room // stage_bytes(outputs, depth, rows), math.ceil(inputs / depth))
    stages = min(max(in_flight, 2) + 1, _MOST_STAGES)
    prefetch = min(_PREFETCHED_WEIGHTS // all_outputs // 64 * 64, inputs)
    # A product whose weights were all prefetched leaves the memory idle for the next one's.
    early = prefetch == inputs
    return Tiles(outputs, depth, stages, overlap=card.overlaps, prefetch=prefetch, early=early)
