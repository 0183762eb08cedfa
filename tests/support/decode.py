"""The kernels of decoding against their twins, on any device."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from megarl.engines.fp8 import quantize
from megarl.kernels import (
    decode_attention_triton,
    decode_heads_triton,
    decode_inputs_triton,
    decode_products_triton,
    decode_rows_triton,
    decode_torch,
)
from megarl.kernels.decode_torch import Heads, Linear

FP8_SUM_ERROR = 8e-3  # Hopper adds FP8 products with fewer bits than float32 has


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


def drawing(device, dtype, seed):
    random = torch.Generator(device).manual_seed(seed)

    def draw(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, generator=random, device=device) * scale).to(dtype)

    return draw


def check_products(device, dtype, rows, hidden, ffn, fp8):
    """Against float64, and then against the twins' roundings. Returns the number of terms."""
    draw = drawing(device, dtype, rows)

    def operands(outputs, inputs):
        x = draw(rows, inputs) * draw(rows, 1).sigmoid()  # so that no two scales are alike
        weight = draw(outputs, inputs, scale=inputs**-0.5) * draw(outputs, 1).sigmoid()
        return decode_torch.as_rows(x, fp8), Linear(*quantize(weight)) if fp8 else Linear(weight)

    def exact(values, scales):
        return values.double() * (scales if fp8 else 1)

    x, down = operands(hidden, ffn)
    down = down._replace(bias=draw(hidden))
    expected = exact(*x) @ exact(down.weight, down.scales).T + down.bias
    terms = decode_products_triton.project(x, down)
    for result in (terms, decode_torch.project(x, down)):
        errors = (result.sum(0) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (FP8_SUM_ERROR if fp8 and device == "cuda" else 3e-5)
    assert terms.equal(decode_products_triton.project(x, down))

    x, gate_up = operands(2 * ffn, hidden)
    activation = decode_products_triton.gated(x, gate_up, dtype)
    twin = decode_torch.gated(x, gate_up, dtype)
    if fp8 and device == "cuda":
        assert (activation - twin).float().norm() < 3 * FP8_SUM_ERROR * twin.float().norm()
    else:
        check_rows(activation, twin)
    return len(terms)


def check_heads(device, dtype, rows, heads, kv_heads, size, head_norms):
    """Gives the kernel and its twin the same inputs. The second row only pads."""
    draw = drawing(device, dtype, rows)
    terms = draw(3, rows, (heads + 2 * kv_heads) * size, dtype=torch.float32)
    untouched = draw(5, 16, kv_heads, 2 * size).transpose(1, 2)  # as vLLM lays it out
    slots = draw(5 * 16).argsort()[:rows]
    slots[1:2] = -1
    norms = [1 + draw(size, scale=0.2) for _ in range(2 * head_norms)]
    ours = Heads(draw(rows, size, dtype=torch.float32), untouched.clone(), slots, *norms)
    theirs = ours._replace(cache=untouched.clone())
    queries = decode_heads_triton.split_heads(terms, ours, 0.1)
    check_rows(queries, decode_torch.split_heads(terms, theirs, 0.1))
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
    stream = torch.randn(rows, hidden, device=device).to(dtype)
    branch = torch.randn(2, rows, hidden, device=device)
    gate_and_up = torch.randn(rows, 2 * ffn, device=device).to(dtype)
    stream[-1] = branch[:, -1] = gate_and_up[-1] = 0
    norm = 1 + torch.randn(hidden, device=device).to(dtype) / 5

    def results(kernels):
        added, normed = kernels.add_and_norm(stream, branch, norm, 0.1, fp8)
        assert added.equal(stream + (branch[0] + branch[1]).to(dtype))
        return normed, kernels.as_rows(kernels.activate(gate_and_up), fp8)

    for ours, theirs in zip(results(decode_rows_triton), results(decode_torch), strict=True):
        assert ours.values.dtype == theirs.values.dtype
        assert (ours.values.float() != theirs.values.float()).float().mean() < 0.01  # ties
        eps = torch.finfo(ours.values.dtype).eps
        assert ours.values.float().allclose(theirs.values.float(), rtol=eps, atol=2**-9)
        assert ours.scales.allclose(theirs.scales) if fp8 else ours.scales is None


def check_advance(device):
    """Row 1 stops now, row 2 has stopped before, and row 3 only pads."""
    tokens = torch.tensor([9, 4, 2, 1], device=device)[1:]  # as unaligned as a burst's
    is_stop = torch.tensor([False, False, True, False, False], device=device)
    for kernels in (decode_inputs_triton, decode_torch):
        ids = torch.full((4,), 3, dtype=torch.int32, device=device)
        positions = torch.tensor([6, 30, 17, 5], device=device)
        lengths = torch.tensor([7, 31, 0, 0], dtype=torch.int32, device=device)
        kernels.advance(tokens, is_stop, ids, positions, lengths)
        assert ids.tolist() == [4, 2, 1, 3]
        assert positions.tolist() == [7, 31, 18, 5]
        assert lengths.tolist() == [8, 0, 0, 0]
