"""Compiles every kernel as a card of one generation would, without a card.

Prints the largest use of shared memory. Triton's driver is the one thing replaced.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megarl.kernels import (
    decode_triton,
    experts_triton,
    head_triton,
    layers_triton,
    merge_triton,
    sampling_triton,
)
from megarl.kernels.decode_tiles import Card
from megarl.kernels.decode_torch import Heads, Projection, Stream
from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors
from megarl.kernels.merge import HASH

CARDS = {
    80: Card(108, 163 * 1024, overlaps=False),
    86: Card(84, 99 * 1024, overlaps=False),
    90: Card(132, 227 * 1024, overlaps=True),
}


def decode(card, rows):
    """A layer's products at the shape of Qwen2.5-1.5B."""
    decode_triton.card_of = lambda device: card
    empty = partial(torch.empty, dtype=torch.bfloat16)
    down = Projection(empty(1536, 8960))
    stream = decode_triton.add_to_stream(Stream.of(empty(rows, 1536)), empty(rows, 8960), down)
    heads = Heads(torch.empty(rows, 128), empty(9, 2, 32, 256), torch.arange(rows))
    qkv = Projection(empty(2048, 1536), empty(2048), empty(1536))
    decode_triton.attention_inputs(stream, qkv, heads)
    decode_triton.gated(stream, Projection(empty(17920, 1536), None, empty(1536)))


def main(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    kernels, run = [], JITFunction.run
    JITFunction.run = lambda self, *a, **k: kernels.append(run(self, *a, **k | {"warmup": True}))
    head_triton._is_hopper = lambda device: arch == 90
    for dtype in (torch.bfloat16, torch.float32):
        hidden, weight = torch.zeros(16, 128, dtype=dtype), torch.zeros(1000, 128, dtype=dtype)
        targets, reference = torch.zeros(16, dtype=torch.int32), torch.zeros(16)
        head = Head(weight, triton=True)
        head.score(hidden, targets)
        for frozen in (reference, Factors(hidden, weight)):
            head.backward(hidden, targets, lambda s, _: s.kl.sum(), weight.float(), frozen)
        teacher = Factors(hidden.repeat(1, 2), weight.repeat(1, 2))
        student = Head(weight, estimator="forward_kl", triton=True, reference_temperature=8.0)
        student.backward(hidden, targets, lambda s, _: s.kl.sum(), None, teacher)
        x = torch.zeros(4, 12, 128, dtype=dtype, requires_grad=True)
        layers_triton.SwiGLU.apply(x).sum().backward()
        layers_triton.Rotate.apply(x, torch.zeros(4, 64), torch.zeros(4, 64)).sum().backward()
        experts_triton.sum_rows(hidden, torch.zeros(16, 8, dtype=torch.int64))
        activation = experts_triton.activate(hidden, reference)
        experts_triton.activate_backward(hidden, reference, activation)
        experts_triton.activate(hidden, reference, 7.0)
        experts_triton.activate_backward(hidden, reference, activation, 7.0)
        experts_triton.accumulate(weight.float(), weight)
    merge_triton.add_change(*torch.zeros(2, 16, 128, dtype=torch.bfloat16), 1.0, HASH)
    ids = torch.zeros(16, dtype=torch.int64)
    sampling_triton.draw(torch.zeros(16, 151_936), reference, ids, ids, ids, reference)
    decode(CARDS[arch], rows=32)
    for kernel in kernels[-3:]:  # only pipelined loads of 16 bytes reach the memory's speed
        assert "cp.async.cg" in kernel.asm["ptx"]
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl
    assert all(kernel.asm["cubin"] for kernel in kernels)
    print(max(kernel.metadata.shared for kernel in kernels))


if __name__ == "__main__":
    main(int(sys.argv[1]))
