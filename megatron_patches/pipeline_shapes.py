"""Makes pipeline stages exchange tensor shapes in separate messages.

Packs differ in length, so stages announce each tensor's shape before they send it, and Megatron
batches those messages. In an interleaved pipeline of two stages both neighbours are the same rank,
and the batch swaps the activation's shape with the gradient's. Megatron's unbatched exchange keeps
the two directions apart, so the shapes use that too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_NO_SHAPE = (0, 0, 0)


def _message(shape: Sequence[int]) -> Tensor:
    return torch.tensor(shape, device=torch.cuda.current_device())


def _shape(message: Tensor | None) -> list[int]:
    return list(_NO_SHAPE) if message is None else message.tolist()


def _communicate_shapes(
    self: Any, to_next: Tensor | None, to_previous: Tensor | None, recv_prev: bool, recv_next: bool
) -> tuple[list[int], list[int]]:
    """Announces the outgoing shapes. Returns those from the previous stage and the next."""
    from megatron.core.pipeline_parallel.p2p_communication import _p2p_ops

    shape_to_next = None if to_next is None else _message(to_next.shape)
    shape_to_previous = None if to_previous is None else _message(to_previous.shape)
    shape_from_previous = _message(_NO_SHAPE) if recv_prev else None
    shape_from_next = _message(_NO_SHAPE) if recv_next else None
    requests = _p2p_ops(
        tensor_send_next=shape_to_next,
        tensor_send_prev=shape_to_previous,
        tensor_recv_prev=shape_from_previous,
        tensor_recv_next=shape_from_next,
        prev_pipeline_rank=self.prev_rank,
        next_pipeline_rank=self.next_rank,
        group=self.pp_group,
    )
    for request in requests.values():
        request.wait()
    return _shape(shape_from_previous), _shape(shape_from_next)


def apply() -> None:
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    P2PCommunicator._communicate_shapes = _communicate_shapes
