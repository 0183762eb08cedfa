"""The fused decoding step, in Triton's interpreter."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from megarl.engines import fused_step
from megarl.engines.fp8 import quantize, rounded
from megarl.engines.fused_step import Cache, FusedStep
from megarl.kernels import decode_tiles
from megarl.kernels.decode_attention_triton import cut
from megarl.kernels.decode_tiles import Card
from megarl.models.spec import read_spec
from tests.support.decode import (
    check_advance,
    check_attention,
    check_heads,
    check_products,
    check_row_kernels,
)
from tests.support.models import plain_model, write_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def fp8_casts(monkeypatch):
    """The interpreter's own cast to FP8 halves a number that rounds up to a power of two."""
    convert = interpreter._convert_float

    def with_torch(data, source, target, rounding):
        if not target.is_fp8e4nv():
            return convert(data, source, target, rounding)
        return torch.tensor(data).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", with_torch)


@pytest.mark.parametrize(("rows", "fp8", "terms"), [(3, False, 5), (70, True, 3), (130, False, 4)])
def test_the_products_match_float64(rows, fp8, terms, monkeypatch):
    monkeypatch.setattr(decode_tiles, "card_of", lambda device: Card(16, 2**16, overlaps=False))
    # The interpreter has no bfloat16 products.
    assert check_products("cpu", torch.float16, rows, 136, 1100, fp8) == terms


@pytest.mark.parametrize(("rows", "head_norms"), [(3, False), (13, True)])
def test_the_split_of_heads_rounds_where_its_twin_does(rows, head_norms):
    check_heads("cpu", torch.float16, rows, 2, 2, 32, head_norms)


@pytest.mark.parametrize("fp8", [False, True])
def test_the_kernels_between_products_round_where_their_twins_do(fp8, fp8_casts):
    check_row_kernels("cpu", torch.float16, 4, 136, 1100, fp8)


def test_rows_move_on_until_their_stop_token():
    check_advance("cpu")


@pytest.mark.parametrize("lengths", [[1, 0, 150, 64], [700, 3], [0, 0]])
def test_attention_matches_float64(lengths):
    check_attention("cpu", torch.float16, lengths, 6, 2, 32)


def test_attention_merges_more_parts_than_it_takes_at_once(monkeypatch):
    monkeypatch.setattr(decode_tiles, "card_of", lambda device: Card(132, 2**16, overlaps=False))
    check_attention("cpu", torch.float16, [2300], 1, 1, 16)


@pytest.mark.parametrize("seed", range(4))
def test_parts_cover_each_row_once_and_could_not_be_much_shorter(seed, monkeypatch):
    monkeypatch.setattr(decode_tiles, "card_of", lambda device: Card(20, 2**16, overlaps=False))
    lengths = np.random.default_rng(seed).geometric(1 / 2000, 1 + 9 * seed)
    parts = cut(None, torch.tensor(lengths, dtype=torch.int32), kv_heads=2, size=16)
    assert parts.ends[-1] <= len(parts.spans)
    *of_rows, spare = parts.spans.tensor_split(parts.ends.tolist())
    for row, spans in enumerate(of_rows):
        assert (spans[:, 0] == row).all()
        tokens = [token for _, first, end in spans.tolist() for token in range(first, end)]
        assert tokens == list(range(lengths[row]))
    assert (spare[:, 0] == -1).all()
    best = next(size for size in count(128) if np.ceil(lengths / size).sum() <= len(parts.spans))
    assert (parts.spans[:, 2] - parts.spans[:, 1]).max() <= 1.05 * best + 16


def with_vllms_modules(model, fp8):
    """A transformers model's body, with the fused projections that vLLM has."""

    def fuse(*linears):
        weight = torch.cat([linear.weight for linear in linears])
        biases = [linear.bias for linear in linears if linear.bias is not None]
        bias = torch.cat(biases) if biases else None
        if not fp8:
            return SimpleNamespace(weight=weight, bias=bias)
        values, scales = quantize(weight)
        return SimpleNamespace(weight=values.T, weight_scale=scales, bias=bias)

    for layer in model.model.layers:
        attention = layer.self_attn
        attention.qkv_proj = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        layer.mlp.gate_up_proj = fuse(layer.mlp.gate_proj, layer.mlp.up_proj)
        for parent, name in [(attention, "o_proj"), (layer.mlp, "down_proj")]:
            setattr(parent, name, fuse(parent._modules.pop(name)))
    return model.model


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "attention_bias": True, "rope_scaling": YARN},
        {"model_type": "qwen3"},
    ],
    ids=["llama", "qwen3"],
)
@pytest.mark.parametrize("few_rows", [64, 0], ids=["our products", "cuBLAS's"])
def test_the_step_matches_transformers(fields, few_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(fused_step, "FEW_ROWS", few_rows)
    ours, expected = decode(write_model(tmp_path, head_dim=16, **fields))
    assert (ours - expected).abs().max() < 1e-5


def test_the_step_in_fp8_is_near_transformers(tmp_path, fp8_casts):
    ours, expected = decode(write_model(tmp_path, model_type="qwen3", head_dim=16), fp8=True)
    assert 1e-3 < (ours - expected).norm() / expected.norm() < 0.1


@torch.no_grad()
def decode(folder, fp8=False):
    """The step's hidden states for one sequence, and those of transformers in float64.

    Its first six tokens are the rows of one pass. Its slots are its positions.
    """
    ids = torch.arange(30, 37)
    exact = plain_model(folder, torch.float64).model
    for name, weight in exact.named_parameters():
        if fp8 and name.endswith("_proj.weight"):
            weight.copy_(rounded(weight))
    expected = exact(ids[None]).last_hidden_state[0]
    model = with_vllms_modules(plain_model(folder), fp8)
    step = FusedStep(read_spec(folder, 16), 16, torch.device("cpu"), fp8)
    layers = torch.zeros(2, 4, 2, 4, 32)
    hidden = []
    for positions in torch.arange(7).split(6):
        table = torch.arange(4).repeat(len(positions), 1)
        cache = Cache(layers, positions, table, positions.int() + 1)
        hidden.append(step(model, ids[positions], positions, cache))
    return torch.cat(hidden), expected
