"""From the tokens that a decoding step drew to the next step's inputs, in one launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _advance_kernel(
    tokens: tl.tensor, is_stop: tl.tensor, ids: tl.tensor, positions: tl.tensor, lengths: tl.tensor
) -> None:
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    position = tl.load(positions + row)
    length = tl.load(lengths + row)
    has_ended = (length == 0) | tl.load(is_stop + token)
    tl.store(ids + row, token)
    tl.store(positions + row, position + 1)
    tl.store(lengths + row, tl.where(has_ended, 0, length + 1))


def advance(
    tokens: Tensor, is_stop: Tensor, ids: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    """`decode_torch.advance`."""
    _advance_kernel[(len(tokens),)](tokens, is_stop, ids, positions, lengths, num_warps=1)
