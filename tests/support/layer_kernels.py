"""The trainer's attention, norm and RoPE kernels against float64, on any device."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from megarl.kernels.attention_triton import Attend, Spans
from megarl.kernels.layers_triton import SplitAndRotate
from megarl.kernels.norm_triton import AddAndNorm, Norm


def check_gradients(ours, plain, inputs):
    """Compares the outputs of two functions, and their gradients. `plain` runs in float64."""
    inputs = [x.requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    output = ours(*inputs)
    expected = plain(*exact)
    grad = torch.randn_like(output)
    results = output, *torch.autograd.grad(output, inputs, grad)
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for result, right in zip(results, wanted, strict=True):
        assert result.dtype == output.dtype
        assert (result - right).norm() < torch.finfo(output.dtype).eps * right.norm()


def check_attention(device, dtype, groups, heads, kv_heads, size):
    """`groups` has the length of each shared prompt, and those of its responses."""
    lengths = []
    keys = []
    for prompt, responses in groups:
        shared = sum(lengths) + np.arange(prompt)
        for i, response in enumerate(responses):
            lengths.append(response if i else prompt + response)
            keys.append([*shared, *range(sum(lengths) - response, sum(lengths))])

    def plain(q, k, v):
        outputs = []
        for queries, own in zip(q.split(lengths), keys, strict=True):
            is_seen = q.new_ones(len(queries), len(own)).tril(len(own) - len(queries)).bool()
            by_head = [x.transpose(0, 1) for x in (queries, k[own], v[own])]
            output = scaled_dot_product_attention(*by_head, is_seen, scale=0.2, enable_gqa=True)
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    def ours(q, k, v):
        sources = torch.tensor(np.concatenate(keys), dtype=torch.int32, device=device)
        spans = Spans(lengths, [len(own) for own in keys], torch.device(device))
        return Attend.apply(q, k, v, sources, spans, 0.2)

    shapes = [(sum(lengths), count, size) for count in (heads, kv_heads, kv_heads)]
    check_gradients(ours, plain, [torch.randn(s, device=device).to(dtype) for s in shapes])


def check_norm(device, dtype, shape):
    inputs = [torch.randn(s, device=device).to(dtype) for s in (shape, shape[-1:])]
    check_gradients(
        lambda x, weight: Norm.apply(x, weight, 0.1),
        lambda x, weight: torch.rms_norm(x, weight.shape, weight, 0.1),
        inputs,
    )


def check_add_and_norm(device, dtype, shape):
    def ours(weight, stream, branch=None):
        return torch.stack(AddAndNorm.apply(stream, branch, weight, 0.1))

    def plain(weight, stream, branch=0):
        total = stream + branch
        return torch.stack([total, torch.rms_norm(total, weight.shape, weight, 0.1)])

    inputs = [torch.randn(s, device=device).to(dtype) for s in (shape[-1:], shape, shape)]
    check_gradients(ours, plain, inputs)
    check_gradients(ours, plain, inputs[:2])


def check_split(device, dtype, kv_heads, group, size):
    angles = torch.randn(37, size // 2, device=device)

    def turn(x):
        turned = torch.complex(*x.chunk(2, -1)) * (1j * angles[:, None].double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    def ours(qkv):
        return torch.cat(SplitAndRotate.apply(qkv, angles.cos(), angles.sin()), 1)

    def plain(qkv):
        q, k, v = (x.flatten(1, 2) for x in qkv.split([group, 1, 1], 2))
        return torch.cat([turn(q), turn(k), v], 1)

    qkv = torch.randn(len(angles), kv_heads, group + 2, size, device=device)
    check_gradients(ours, plain, [qkv.to(dtype)])
