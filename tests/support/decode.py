"""The kernels of decoding against their twins, on any device."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from megarl.kernels import decode_attention_triton, decode_rows_triton, decode_torch, decode_triton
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


def check_attention(device, dtype, lengths, heads, kv_heads, size):
    """Against torch's in float64. Blocks are scattered, and all that no row may read is NaN."""
    width = max(lengths) // 16 + 1
    table = torch.randperm(len(lengths) * width, device=device).view(-1, width).int()
    cache = torch.full((table.numel(), 16, kv_heads, 2 * size), torch.nan, device=device).to(dtype)
    queries = 2 * torch.randn(len(lengths), heads, size, device=device).to(dtype)
    expected = torch.zeros_like(queries, dtype=torch.float64)
    for row, length in enumerate(lengths):
        token = torch.arange(length, device=device)
        growth = (token[:, None, None] + 1) / length  # so that the largest score comes late
        entries = (torch.randn(length, kv_heads, 2 * size, device=device) * growth).to(dtype)
        cache[table[row, token // 16], token % 16] = entries
        if length:
            keys, values = entries.double().transpose(0, 1).chunk(2, 2)
            query = queries[row, :, None].double()
            expected[row] = scaled_dot_product_attention(query, keys, values, enable_gqa=True)[:, 0]

    cache = cache.transpose(1, 2)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    parts = decode_attention_triton.cut(table, lengths, kv_heads, size)
    ours = decode_attention_triton.attend(queries.clone(), cache, parts)
    for outputs in (ours, decode_torch.attend(queries, cache, table, lengths)):
        errors = (outputs - expected).norm(dim=2)
        assert (errors <= torch.finfo(dtype).eps * expected.norm(dim=2)).all()


def check_row_kernels(device, dtype, rows, hidden, ffn, fp8):
    """The last row is all zeros, as one that only pads may be."""
    stream, branch = torch.randn(2, rows, hidden, device=device).to(dtype)
    gate_and_up = torch.randn(rows, 2 * ffn, device=device).to(dtype)
    stream[-1] = branch[-1] = gate_and_up[-1] = 0
    norm = 1 + torch.randn(hidden, device=device).to(dtype) / 5

    def results(kernels):
        added, normed = kernels.add_and_norm(stream, branch, norm, 0.1, fp8)
        assert added.equal(stream + branch)
        return normed, kernels.activate(gate_and_up, fp8), kernels.as_rows(stream, fp8)

    for ours, theirs in zip(results(decode_rows_triton), results(decode_torch), strict=True):
        assert ours.values.dtype == theirs.values.dtype
        assert (ours.values.float() != theirs.values.float()).float().mean() < 0.01  # ties
        eps = torch.finfo(ours.values.dtype).eps
        assert ours.values.float().allclose(theirs.values.float(), rtol=eps, atol=2**-9)
        assert ours.scales.allclose(theirs.scales) if fp8 else ours.scales is None
