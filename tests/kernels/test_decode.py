"""The fused decoding step, in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from megarl.engines import fused_step
from megarl.engines.fused_step import Cache, FusedStep
from megarl.kernels import decode_tiles
from megarl.kernels.decode_attention_triton import cut
from megarl.kernels.decode_tiles import Card
from megarl.models.spec import read_spec
from tests.support.decode import check_attention, check_products, check_row_kernels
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


@pytest.mark.parametrize(("rows", "head_norms"), [(3, False), (13, True)])
def test_the_kernels_round_where_their_twins_do(rows, head_norms):
    # The interpreter has no bfloat16 products.
    check_products("cpu", torch.float16, rows, 136, 72, 2, 2, 32, head_norms)


@pytest.mark.parametrize("fp8", [False, True])
def test_the_kernels_between_products_round_where_their_twins_do(fp8, fp8_casts):
    check_row_kernels("cpu", torch.float16, 4, 136, 1100, fp8)


@pytest.mark.parametrize("lengths", [[1, 0, 150, 64], [700, 3]])
def test_attention_matches_float64(lengths):
    check_attention("cpu", torch.float16, lengths, 6, 2, 32)


def test_attention_merges_more_parts_than_it_takes_at_once(monkeypatch):
    monkeypatch.setattr(decode_tiles, "card_of", lambda device: Card(132, 2**16, overlaps=False))
    check_attention("cpu", torch.float16, [2300], 1, 1, 16)


@pytest.mark.parametrize("seed", range(4))
def test_parts_cover_each_row_once_and_none_is_much_longer_than_its_share(seed, monkeypatch):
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
    assert (parts.spans[:, 2] - parts.spans[:, 1]).max() <= 1.5 * max(lengths.sum() / 20, 128) + 16


def with_vllms_modules(model):
    """A transformers model's body, with the fused projections that vLLM has."""

    def fuse(*linears):
        weight = torch.cat([linear.weight for linear in linears])
        biases = [linear.bias for linear in linears if linear.bias is not None]
        return SimpleNamespace(weight=weight, bias=torch.cat(biases) if biases else None)

    for layer in model.model.layers:
        attention = layer.self_attn
        attention.qkv_proj = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        layer.mlp.gate_up_proj = fuse(layer.mlp.gate_proj, layer.mlp.up_proj)
    return model.model


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "attention_bias": True, "rope_scaling": YARN},
        {"model_type": "qwen3"},
    ],
    ids=["llama", "qwen3"],
)
@pytest.mark.parametrize("few_rows", [16, 0], ids=["fused products", "library products"])
def test_the_step_matches_transformers(fields, few_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(fused_step, "FEW_ROWS", few_rows)
    ours, expected = decode(write_model(tmp_path, head_dim=16, **fields))
    assert (ours - expected).abs().max() < 1e-5


def test_the_step_in_fp8_is_near_transformers(tmp_path, fp8_casts):
    def product(x, linear):
        return (x.values.float() * x.scales) @ linear.weight.T

    ours, expected = decode(write_model(tmp_path, model_type="qwen3", head_dim=16), product)
    assert 1e-3 < (ours - expected).norm() / expected.norm() < 0.1


@torch.no_grad()
def decode(folder, fp8_product=None):
    """The step's hidden states for one sequence, and those of transformers in float64.

    Its first six tokens are the rows of one pass. Its slots are its positions.
    """
    ids = torch.arange(30, 37)
    expected = plain_model(folder, torch.float64).model(ids[None]).last_hidden_state[0]
    model = with_vllms_modules(plain_model(folder))
    step = FusedStep(read_spec(folder, 16), 16, torch.device("cpu"), fp8_product)
    layers = torch.zeros(2, 4, 2, 4, 32)
    hidden = []
    for positions in torch.arange(7).split(6):
        table = torch.arange(4).repeat(len(positions), 1)
        cache = Cache(layers, positions, table, positions.int() + 1)
        hidden.append(step(model, ids[positions], positions, cache))
    return torch.cat(hidden), expected
