"""The RMS norm, RoPE and SwiGLU: one Triton pass each on a GPU, plain torch elsewhere."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm over the last dimension."""
    if x.is_cuda:
        from megarl.kernels.norm_triton import Norm

        return Norm.apply(x, weight, eps)
    return torch.rms_norm(x, weight.shape, weight, eps)


def add_and_norm(
    stream: Tensor, branch: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The stream plus any branch, and the norm of that. One pass also adds up their gradients."""
    if stream.is_cuda:
        from megarl.kernels.norm_triton import AddAndNorm

        return AddAndNorm.apply(stream, branch, weight, eps)
    if branch is not None:
        stream = stream + branch
    return stream, rms_norm(stream, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [tokens, heads, size], in fp32. `cos` and `sin` are [tokens, size / 2].

    If they are narrower than that, a head's later channels stay as they are.
    """
    turned = 2 * cos.shape[1]
    if turned < x.shape[2]:
        first, rest = x.split([turned, x.shape[2] - turned], 2)
        return torch.cat([rotate(first, cos, sin), rest], 2)
    if x.is_cuda:
        from megarl.kernels.layers_triton import Rotate

        return Rotate.apply(x, cos, sin)
    a, b = x.float().chunk(2, -1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of [tokens, KV heads, its queries + 2, size], after RoPE."""
    if qkv.is_cuda:
        from megarl.kernels.layers_triton import SplitAndRotate

        return SplitAndRotate.apply(qkv, cos, sin)
    q = rotate(qkv[:, :, :-2].flatten(1, 2), cos, sin)
    return q, rotate(qkv[:, :, -2], cos, sin), qkv[:, :, -1]


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, of the two halves of the last dimension."""
    if x.is_cuda:
        from megarl.kernels.layers_triton import SwiGLU

        return SwiGLU.apply(x)
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
