"""The fused decoding step, in Triton's interpreter."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from megarl.engines.fused_step import Attention, FusedStep
from megarl.models.spec import read_spec
from tests.support.decode import check_products
from tests.support.models import plain_model, write_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(("rows", "head_norms"), [(3, False), (17, True)])
def test_the_kernels_round_where_their_twins_do(rows, head_norms):
    # The interpreter has no bfloat16 products.
    check_products("cpu", torch.float16, rows, 136, 72, 2, 2, 32, head_norms)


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


def attend(cache, positions, queries):
    """For one sequence, whose slots are its positions."""
    keys, values = cache.transpose(0, 1).flatten(1, 2).chunk(2, 2)
    seen = torch.arange(keys.shape[1]) <= positions[:, None]
    by_head = queries.transpose(0, 1)
    output = scaled_dot_product_attention(by_head, keys, values, seen, enable_gqa=True)
    return output.transpose(0, 1).contiguous()


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "attention_bias": True, "rope_scaling": YARN},
        {"model_type": "qwen3"},
    ],
    ids=["llama", "qwen3"],
)
@torch.no_grad()
def test_the_step_matches_transformers(fields, tmp_path):
    folder = write_model(tmp_path, head_dim=16, **fields)
    ids = torch.arange(30, 41)
    expected = plain_model(folder, torch.float64).model(ids[None]).last_hidden_state[0]

    model = with_vllms_modules(plain_model(folder))
    step = FusedStep(read_spec(folder, 16), 16, torch.device("cpu"))
    caches = torch.zeros(2, 4, 2, 4, 32)  # of each layer
    for positions in torch.arange(11).split(10):  # a prompt, and one more token
        attentions = [Attention(c, positions, partial(attend, c, positions)) for c in caches]
        hidden = step(model, ids[positions], positions, attentions)
        assert (hidden - expected[positions]).abs().max() < 1e-5
