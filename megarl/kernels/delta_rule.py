"""The parts of a gated delta net, over sequences laid end to end.

On a GPU in bfloat16 they are fla-core's kernels. Elsewhere they are plain torch: in float32 those
kernels would round their products to TF32.
"""

import importlib.util
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from megarl.errors import InputError

_CHUNK = 64
_NORM_EPS = 1e-6  # of the queries' and keys' lengths, as in fla-core


class Bounds(NamedTuple):
    """Where each sequence starts, and where the last one ends."""

    device: Tensor
    host: Tensor

    def spans(self) -> list[slice]:
        return [slice(start, end) for start, end in pairwise(self.host.tolist())]


def uses_fla(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def check_kernels(device: torch.device, dtype: torch.dtype, trains: bool) -> None:
    """Refuses what fla-core would refuse only in a step."""
    if not uses_fla(device, dtype):
        return
    if importlib.util.find_spec("fla") is None:
        raise InputError(
            "On a GPU this model's delta nets need fla-core. Install megarl's extra `fla`."
        )
    from fla import backends, utils

    needs_tilelang = trains and utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1
    if needs_tilelang and not backends.TileLangBackend.is_available():
        raise InputError(
            "On Hopper, the backward pass of this model's delta nets needs tilelang and nvcc. "
            "Install megarl's extra `fla`, and a CUDA toolkit or the package nvidia-cuda-nvcc."
        )


def convolve(x: Tensor, weight: Tensor, bounds: Bounds, tails: Tensor | None) -> Tensor:
    """The SiLU of a causal convolution of each channel. `x` is [tokens, channels].

    `weight` is [channels, taps]. `tails` has the inputs before each sequence, as
    [sequences, channels, taps], of which the oldest isn't read. None stands for zeros.
    """
    if uses_fla(x.device, x.dtype):
        from fla.modules.causal_conv1d import causal_conv1d

        output, _ = causal_conv1d(
            x[None],
            weight,
            initial_state=tails,
            activation="silu",
            cu_seqlens=bounds.device,
            cu_seqlens_cpu=bounds.host,
        )
        return output[0]
    spans = bounds.spans()
    if tails is None:
        tails = x.new_zeros(len(spans), *weight.shape)
    outputs = []
    for span, tail in zip(spans, tails, strict=True):
        inputs = torch.cat([tail[:, 1:], x[span].T], 1)
        outputs.append(conv1d(inputs, weight[:, None], groups=len(weight)).T)
    return silu(torch.cat(outputs))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounds: Bounds, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gated delta rule's outputs, in the shape of `v`, and each sequence's last state.

    At each token a head's state S decays by exp(g), gains beta k (v - S'k)', and gives S'q. Here
    `k` has length 1, and `q` the length 1 / sqrt(key size).

    `q` and `k` are [tokens, key heads, key size], `v` is [tokens, heads, size], and `g` and `beta`
    are [tokens, heads]. States are [sequences, heads, key size, size] in float32, or None for 0.
    """
    if uses_fla(v.device, v.dtype):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, last_states = chunk_gated_delta_rule(
            *(x[None] for x in (q, k, v, g, beta)),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds.device,
            cu_seqlens_cpu=bounds.host,
        )
        return output[0], last_states
    spans = bounds.spans()
    _, heads, size = v.shape
    _, key_heads, key_size = k.shape
    if states is None:
        states = v.new_zeros(len(spans), heads, key_size, size, dtype=torch.float32)
    q, k = (_unit(x.float()).repeat_interleave(heads // key_heads, 1) for x in (q, k))
    inputs = [q / key_size**0.5, k, v.float(), g.float()[..., None], beta.float()[..., None]]
    outputs = []
    last = []
    for span, state in zip(spans, states, strict=True):
        chunks = [x[span].transpose(0, 1).split(_CHUNK, 1) for x in inputs]
        for chunk in zip(*chunks, strict=True):
            output, state = _through_chunk(state, *chunk)
            outputs.append(output)
        last.append(state)
    return torch.cat(outputs, 1).transpose(0, 1).to(v.dtype), torch.stack(last)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPS)


def _through_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's outputs, and the state after it. The inputs are [heads, tokens, size or 1]."""
    tokens = g.shape[1]
    kept = g.cumsum(1).exp()  # of the first state, at each token
    # decay[i, j] is what is left at token i of what token j wrote. Differences of the running
    # sum would lose a small g behind a large one.
    decay = g.expand(-1, -1, tokens).tril(-1).cumsum(1).exp().tril()
    # What a token writes depends on what the earlier ones wrote: a triangular system.
    overlaps = beta * (k @ k.mT) * decay
    errors = beta * (v - kept * k @ state)
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    output = kept * q @ state + (q @ k.mT * decay) @ written
    return output, kept[:, -1:] * state + (k.mT * decay[:, -1:]) @ written


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """An RMS norm over the last dimension, times the SiLU of `gate`. `weight` is float32."""
    if uses_fla(x.device, x.dtype):
        from fla.modules.norm.fused_norm_gate import rms_norm_gated

        return rms_norm_gated(x, gate, weight, None, eps=eps)
    normed = torch.rms_norm(x.float(), weight.shape, weight, eps)
    return (normed * silu(gate.float())).to(x.dtype)
