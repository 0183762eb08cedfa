"""The fused products of decoding against their twins, on any device."""

import torch

from megarl.kernels import decode_torch, decode_triton
from megarl.kernels.decode_torch import Heads, Projection, Stream


def check_rows(ours, theirs):
    """A rounding that only one side makes gives every row an error of a fifth of `eps`.

    The order of a sum can tip one rounding of a norm, and then moves that row as much.
    """
    eps = torch.finfo(ours.dtype).eps
    errors = (ours.double() - theirs).flatten(1).norm(dim=1) / theirs.double().flatten(1).norm(
        dim=1
    )
    assert errors.min() < eps / 12, errors
    assert errors.max() < eps, errors


def check_products(device, dtype, rows, hidden, ffn, heads, kv_heads, size, head_norms):
    """Gives each kernel and its twin the same inputs. The second row only pads."""
    random = torch.Generator(device).manual_seed(rows)

    def draw(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, generator=random, device=device) * scale).to(dtype)

    def projection(outputs, inputs, bias=False, norm=False):
        weight = draw(outputs, inputs, scale=inputs**-0.5)
        gain = 1 + draw(inputs, scale=0.2) if norm else None
        return Projection(weight, draw(outputs) if bias else None, gain, 0.1)

    before = Stream.of(draw(rows, hidden)), draw(rows, ffn), projection(hidden, ffn, bias=True)
    stream = decode_triton.add_to_stream(*before)
    check_rows(stream.values, decode_torch.add_to_stream(*before).values)
    assert stream.squares.sum(0).allclose(stream.values.float().square().sum(1))

    gate_up = projection(2 * ffn, hidden, norm=True)
    activation = decode_triton.gated(stream, gate_up)
    check_rows(activation, decode_torch.gated(stream, gate_up))
    assert activation.equal(decode_triton.gated(stream, gate_up))

    qkv = projection((heads + 2 * kv_heads) * size, hidden, bias=not head_norms, norm=True)
    untouched = draw(5, 16, kv_heads, 2 * size).transpose(1, 2)  # as vLLM lays it out
    slots = torch.randperm(5 * 16, generator=random, device=device)[:rows]
    slots[1:2] = -1
    norms = [1 + draw(size, scale=0.2) for _ in range(2 * head_norms)]
    ours = Heads(draw(rows, size, dtype=torch.float32), untouched.clone(), slots, *norms)
    theirs = ours._replace(cache=untouched.clone())
    queries = decode_triton.attention_inputs(stream, qkv, ours)
    check_rows(queries, decode_torch.attention_inputs(stream, qkv, theirs))
    written = (theirs.cache != untouched).any(3)
    assert written.sum() == (slots >= 0).sum() * kv_heads
    assert ours.cache[~written].equal(untouched[~written])
    check_rows(ours.cache[written], theirs.cache[written])
