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
    decode_attention_triton,
    decode_heads_triton,
    decode_inputs_triton,
    decode_products_triton,
    decode_rows_triton,
    decode_tiles,
    experts_triton,
    head_triton,
    layers_triton,
    merge_triton,
    sampling_triton,
)
from megarl.kernels.attention_triton import Attend, Spans
from megarl.kernels.decode_tiles import Card
from megarl.kernels.decode_torch import Heads, Linear
from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors
from megarl.kernels.merge import HASH
from megarl.kernels.norm_triton import AddAndNorm, Norm

CARDS = {
    80: Card(108, 163 * 1024, overlaps=False),
    86: Card(84, 99 * 1024, overlaps=False),
    90: Card(132, 227 * 1024, overlaps=True),
}


def decode(card, rows):
    """A layer's decoding at the shape of Qwen2.5-1.5B."""
    decode_tiles.card_of = lambda device: card
    empty = partial(torch.empty, dtype=torch.bfloat16)
    for fp8 in (False, True) if card.overlaps else (False,):
        terms = torch.empty(5, rows, 1536)
        _, x = decode_rows_triton.add_and_norm(empty(rows, 1536), terms, empty(1536), 1e-6, fp8)
        weight = decode_rows_triton.as_rows(empty(17920, 1536), fp8)
        decode_products_triton.gated(x, Linear(*weight), torch.bfloat16)
        decode_products_triton.project(x, Linear(weight.values[:2048], weight.scales, empty(2048)))
    decode_rows_triton.activate(empty(rows, 17920))
    heads = Heads(torch.empty(rows, 128), empty(9, 2, 32, 256), torch.arange(rows))
    normed = heads._replace(query_norm=empty(128), key_norm=empty(128))
    queries = decode_heads_triton.split_heads(torch.empty(4, rows, 2048), normed, 1e-6)
    table = torch.zeros(rows, 16, dtype=torch.int32)
    parts = decode_attention_triton.cut(table, table[:, 0].clone(), 2, 128)
    decode_attention_triton.attend(queries, heads.cache, parts)


def attend(size):
    q, k, v = torch.zeros(3, 16, 2, size, dtype=torch.bfloat16, requires_grad=True)
    spans = Spans([16], [16], q.device)
    Attend.apply(q, k, v, torch.arange(16, dtype=torch.int32), spans, 0.1).sum().backward()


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
        Norm.apply(x, torch.ones(128, dtype=dtype), 1e-6).sum().backward()
        sum(AddAndNorm.apply(x, x, torch.ones(128, dtype=dtype), 1e-6)).sum().backward()
        heads = layers_triton.SplitAndRotate.apply(x.view(4, 2, 6, 128), *torch.zeros(2, 4, 64))
        torch.cat(heads, 1).sum().backward()
        layers_triton.SwiGLU.apply(x).sum().backward()
        layers_triton.Rotate.apply(x, torch.zeros(4, 64), torch.zeros(4, 64)).sum().backward()
        experts_triton.sum_rows(hidden, torch.zeros(16, 8, dtype=torch.int64))
        activation = experts_triton.activate(hidden, reference)
        experts_triton.activate_backward(hidden, reference, activation)
        experts_triton.activate(hidden, reference, 7.0)
        experts_triton.activate_backward(hidden, reference, activation, 7.0)
        experts_triton.accumulate(weight.float(), weight)
    merge_triton.add_change(*torch.zeros(2, 16, 128, dtype=torch.bfloat16), 1.0, HASH)
    merge_triton.add_low_rank(*torch.zeros(3, 96, 96, dtype=torch.bfloat16), 1.0, HASH)
    ids = torch.zeros(16, dtype=torch.int64)
    sampling_triton.draw(torch.zeros(16, 151_936), reference, ids, ids, ids, reference)
    decode_inputs_triton.advance(ids, ids == 0, targets, ids, targets)
    if arch == 90:
        attend(size=64)
        attend(size=128)
    for rows in (8, 64, 256):
        decode(CARDS[arch], rows)
    readers = {"_attend_kernel", "_project_kernel"}
    assert readers <= {kernel.name for kernel in kernels}
    for kernel in (kernel for kernel in kernels if kernel.name in readers):
        # Only pipelined loads of 16 bytes reach the memory's speed.
        assert "cp.async.cg" in kernel.asm["ptx"]
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl
    assert all(kernel.asm["cubin"] for kernel in kernels)
    print(max(kernel.metadata.shared for kernel in kernels))


if __name__ == "__main__":
    main(int(sys.argv[1]))
