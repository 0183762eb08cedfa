"""Packs differ in length, so stages announce each tensor's shape before they send it.

Megatron batches those messages. In an interleaved pipeline of two stages both neighbours are
the same rank, and the batch swaps the activation's shape with the gradient's. Its unbatched
exchange keeps the two directions apart, so the shapes use that too.
"""

from typing import Any

import torch
from torch import Tensor


def _communicate_shapes(
    self: Any, to_next: Tensor | None, to_previous: Tensor | None, recv_prev: bool, recv_next: bool
) -> tuple[list[int], list[int]]:
    from megatron.core.pipeline_parallel.p2p_communication import _p2p_ops

    def message(shape: Any, wanted: bool) -> Tensor | None:
        return torch.tensor(shape, device=torch.cuda.current_device()) if wanted else None

    messages = {
        "tensor_send_next": message(getattr(to_next, "shape", None), to_next is not None),
        "tensor_send_prev": message(getattr(to_previous, "shape", None), to_previous is not None),
        "tensor_recv_prev": message([0, 0, 0], recv_prev),
        "tensor_recv_next": message([0, 0, 0], recv_next),
    }
    neighbours = {"prev_pipeline_rank": self.prev_rank, "next_pipeline_rank": self.next_rank}
    for request in _p2p_ops(**messages, **neighbours, group=self.pp_group).values():
        request.wait()

    def received(name: str) -> list[int]:
        shape = messages[name]
        return [0, 0, 0] if shape is None else shape.tolist()

    return received("tensor_recv_prev"), received("tensor_recv_next")


def apply() -> None:
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    P2PCommunicator._communicate_shapes = _communicate_shapes
