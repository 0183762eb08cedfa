"""How a product of a decoding step is divided over a GPU.

Its time is that of reading the weights, so programs need equal shares and many loads in flight.
The rule here comes from timing layers on an H100. `tools/bench_decode.py --sweep` tries others.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

_LEAST_STEPS = 2  # of a program's loop


class Card(NamedTuple):
    """What the tiles depend on."""

    multiprocessors: int
    shared_bytes: int  # that one program may have
    overlaps: bool  # it can launch a kernel before the last has ended, as from Hopper on


class Tiles(NamedTuple):
    """The settings of one launch."""

    rows: int  # of the input, for each program
    outputs: int  # rows of the weight. A gated product takes so many of each half
    depth: int  # inputs in one step of its loop
    stages: int  # steps whose loads are in flight
    span: int  # inputs in all its steps, which make one term

    @property
    def warps(self) -> int:
        return self.outputs // 16


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(multiprocessors=4, shared_bytes=2**16, overlaps=False)
    card: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack a field
    return Card(card.multi_processor_count, card.shared_memory_per_block_optin, card.major >= 9)


def shared_bytes(tiles: Tiles, itemsize: int, is_gated: bool) -> int:
    """A program's shared memory: the weights and inputs of its steps in flight."""
    outputs = 2 * tiles.outputs if is_gated else tiles.outputs
    return (outputs + tiles.rows) * tiles.depth * itemsize * tiles.stages


def choose_tiles(weight: Tensor, rows: int, card: Card, is_gated: bool) -> Tiles:
    outputs, inputs = weight.shape
    line = 128 // weight.itemsize  # inputs in a line of the GPU's caches
    padded = max(triton.next_power_of_2(rows), 16)
    resident = 1
    if rows <= 8 and weight.itemsize > 1:  # narrow tiles divide most evenly, if rows are this few
        is_wide = min(outputs, inputs) > 2048
        if is_gated:
            tiles = Tiles(8, 64, line, 3, inputs) if is_wide else Tiles(8, 16, 2 * line, 3, inputs)
        elif is_wide:
            tiles = Tiles(8, 16, 8 * line, 3, inputs)
            resident = 3
        else:
            tiles = Tiles(8, 32, 2 * line, 4, inputs)
            resident = 2
    elif is_gated:  # with three stages, a multiprocessor holds three programs in place of two
        programs = math.ceil(outputs / 128) * math.ceil(rows / 64)
        stages = 3 if programs > 2 * card.multiprocessors else 4
        tiles = Tiles(min(padded, 64), 64, line, stages, inputs)
    elif padded > 128:
        tiles = Tiles(128, 128, line, 6, inputs)
    else:
        tiles = Tiles(padded, 64, 2 * line, 4, inputs)
    while shared_bytes(tiles, weight.itemsize, is_gated) > card.shared_bytes and tiles.stages > 2:
        tiles = tiles._replace(stages=tiles.stages - 1)
    return tiles if is_gated else divided(tiles, weight, rows, resident * card.multiprocessors)


def divided(tiles: Tiles, weight: Tensor, rows: int, programs: int) -> Tiles:
    """The tiles with the shortest span that makes no more than `programs`."""
    outputs, inputs = weight.shape
    per_term = math.ceil(rows / tiles.rows) * math.ceil(outputs / tiles.outputs)
    terms = max(programs // per_term, 1)
    steps = max(math.ceil(inputs / terms / tiles.depth), _LEAST_STEPS)
    return tiles._replace(span=steps * tiles.depth)
