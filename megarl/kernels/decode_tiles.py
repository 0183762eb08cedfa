"""How a product with few rows is divided over a GPU.

Its time is that of reading the weights, so programs need equal shares and many loads in flight.
The rule here follows `tools/bench_decode.py --sweep` on Hopper.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

_NARROWEST = 16  # the tensor cores' tile
_SHALLOWEST = 128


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

    @property
    def warps(self) -> int:
        """Each thread must load 4 bytes of the norm in a step, or Triton won't pipeline that."""
        return min(self.depth // 64, 4)


_STREAMING = Tiles(32, 128, 3)  # for many outputs: small programs, of which many are resident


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


def shared_bytes(tiles: Tiles, rows: int) -> int:
    """A program's shared memory: the weights, inputs and norm of its steps in flight."""
    numbers = tiles.depth * (padded_outputs(tiles.outputs) + padded_rows(rows) + 1)
    return 2 * numbers * (tiles.stages - 1)


def choose_tiles(weight: torch.Size, rows: int, card: Card, ragged: bool = False) -> Tiles:
    """Only a `ragged` kernel can take a number of outputs that is no power of two."""
    share = math.ceil(weight[0] / card.multiprocessors)
    resident = math.ceil(share / _NARROWEST)
    if resident > 3:
        return _STREAMING
    outputs = math.ceil(share / resident) if ragged else _NARROWEST
    tiles = Tiles(outputs, 512, stages=4 if resident == 1 else 3)
    while tiles.depth > _SHALLOWEST and resident * shared_bytes(tiles, rows) > card.shared_bytes:
        tiles = tiles._replace(depth=tiles.depth // 2)
    return tiles
