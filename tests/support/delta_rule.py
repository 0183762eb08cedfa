"""The parts of a delta net against their definitions, a token at a time in float64."""

from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu

from megarl.kernels.delta_rule import Bounds, convolve, delta_rule, gated_norm

BOUNDS = [0, 1, 3, 133, 197, 200]  # shorter than the convolution, over three chunks, and just one
TAPS = 4


def plain_rule(q, k, v, g, beta, states):
    q, k = (normalize(x, dim=2).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    outputs, last = [], []
    for (start, end), state in zip(pairwise(BOUNDS), states, strict=True):
        for t in range(start, end):
            state = state * g[t].exp()[:, None, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / q.shape[2] ** 0.5)
        last.append(state)
    return torch.stack(outputs), torch.stack(last)


def plain_convolution(x, weight, tails):
    outputs = []
    for (start, end), window in zip(pairwise(BOUNDS), tails, strict=True):
        for t in range(start, end):
            window = torch.cat([window[:, 1:], x[t, :, None]], 1)
            outputs.append(silu((window * weight).sum(1)))
    return (torch.stack(outputs),)


def plain_norm(x, gate, weight):
    return (x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight * silu(gate),)


def largest_error(ours, plain, inputs):
    """Of the outputs and of every input's gradient, relative to their norms."""
    results = []
    for function, leaves in ((ours, inputs), (plain, [x.double().cpu() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in leaves]
        outputs = function(*leaves)
        random = torch.Generator().manual_seed(1)
        loss = sum((x * torch.randn(x.shape, generator=random).to(x.device)).sum() for x in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
    return max(((x.cpu() - y).norm() / y.norm()).item() for x, y in zip(*results, strict=True))


def delta_net_errors(device, dtype, size):
    """The largest error of each part, with heads of this size."""
    random = torch.Generator().manual_seed(0)

    def noise(*shape, dtype=dtype):
        return torch.randn(shape, generator=random).to(device, dtype)

    bounds = Bounds(torch.tensor(BOUNDS, device=device), torch.tensor(BOUNDS))
    tokens, sequences = BOUNDS[-1], len(BOUNDS) - 1
    # Some heads remember for hundreds of tokens, and some forget at once.
    rates = torch.tensor([1e-3, 1e-2, 0.1, 0.5, 2, 30], device=device)
    g = -rates * noise(tokens, 6, dtype=torch.float32).abs()
    qkv = [noise(tokens, heads, size) for heads in (2, 2, 6)]
    states = noise(sequences, 6, size, size, dtype=torch.float32)
    channels = 4 * size
    return {
        "rule": largest_error(
            lambda *x: delta_rule(*x[:5], bounds, x[5]),
            plain_rule,
            [*qkv, g, noise(tokens, 6).sigmoid(), states],
        ),
        "convolution": largest_error(
            lambda x, weight, tails: [convolve(x, weight, bounds, tails)],
            plain_convolution,
            [noise(tokens, channels), noise(channels, TAPS), noise(sequences, channels, TAPS)],
        ),
        "norm": largest_error(
            lambda *x: [gated_norm(*x, 0.01)],
            plain_norm,
            [qkv[2], noise(tokens, 6, size), noise(size, dtype=torch.float32)],
        ),
    }
