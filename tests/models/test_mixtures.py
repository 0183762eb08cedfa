"""The families with experts: their configs, their tensors, and who holds which."""

import json
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.models.folder import weight_files
from megarl.models.ownership import Place, held, in_shard, in_tensor
from megarl.models.spec import read_spec
from megarl.models.splits import check_layout
from megarl.models.table import weight_table
from tests.support.families import MIXTURES, write_family
from tests.support.models import BASE, make_spec, plain_model, stacks_in


def spec_of(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(BASE | MIXTURES[name] | changes))
    return read_spec(folder, 1)


@pytest.fixture(scope="module", params=MIXTURES)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), request.param)


def test_shards_are_slices_of_the_stacks_that_transformers_loads(folder):
    spec = read_spec(folder, 1)
    files = weight_files(folder, spec)
    tensors = {name: stored.open()[:] for name, stored in files.items()}
    table = {entry.parameter: entry for entry in weight_table(spec, Layout(4, ep=2, etp=2))}
    layer = spec.expert_layers[-1]
    modules = plain_model(folder).model.layers[layer].modules()
    (experts,) = (module for module in modules if hasattr(module, "gate_up_proj"))
    gate_up, down = stacks_in(experts)
    for ep_rank, etp_rank in product(range(2), range(2)):
        gate, up = gate_up.chunk(2)[ep_rank].chunk(2, 1)
        expected = {
            "gate_and_up": torch.cat([gate.chunk(2, 1)[etp_rank], up.chunk(2, 1)[etp_rank]], 1),
            "down": down.chunk(2)[ep_rank].chunk(2, 2)[etp_rank],
        }
        for name, stack in expected.items():
            entry = table[f"decoder.layers.{layer}.mlp.experts.{name}"]
            shard = torch.zeros_like(stack)
            for piece in held(entry, Place(ep_rank=ep_rank, etp_rank=etp_rank)):
                shard[in_shard(entry, piece)] = tensors[piece.name][in_tensor(entry, piece)]
            assert shard.equal(stack)


def test_the_engine_config_and_a_config_saved_again_say_the_same(folder, tmp_path):
    spec = read_spec(folder, 1)
    (tmp_path / "config.json").write_text(json.dumps(spec.engine_config()))
    assert read_spec(tmp_path, 1) == spec
    plain_model(folder).config.save_pretrained(tmp_path)
    assert read_spec(tmp_path, 1) == spec


def test_glm_files_may_hold_a_layer_for_multi_token_prediction(tmp_path):
    folder = write_family(tmp_path / "model", "glm4_moe")
    spec = read_spec(folder, 1)
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    extra = {"model.layers.4.eh_proj.weight": torch.zeros(48, 96)}
    save_file(tensors | extra, tmp_path / "model.safetensors")
    assert weight_files(tmp_path, spec).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok=9 must be from 1 to the 8"),
        ("qwen3_moe", {"num_local_experts": 4}, "num_experts=8 and num_local_experts=4"),
        ("qwen3_moe", {"moe_intermediate_size": 20}, "moe_intermediate_size=20"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2, 3]}, "no layer has experts"),
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func=softmax"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", {"v_head_dim": 32}, "v_head_dim=32"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit=5"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("olmoe", {"clip_qkv": 8}, "clip_qkv"),
        ("glm4_moe", {"n_group": 5}, "n_group=5"),
        ("glm4_moe", {"topk_group": 5}, "topk_group=5"),
        ("glm4_moe", {"partial_rotary_factor": 0.3}, "partial_rotary_factor=0.3"),
    ],
)
def test_a_config_that_can_not_run_is_refused(tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        spec_of(tmp_path, name, **changes)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("qwen3_moe", Layout(6, ep=3), "(?s)this model's 8 experts.*\n  parallel.ep=2"),
        ("qwen3_moe", Layout(8, etp=8), "(?s)of width 32.*\n  parallel.etp=4"),
        ("qwen3_moe", Layout(4, pp=2, ep=4), "must be a multiple of 8"),
        ("olmoe", Layout(4, tp=4), "2 KV heads, which share a norm"),
    ],
)
def test_a_layout_that_can_not_run_is_refused(tmp_path, name, layout, message):
    with pytest.raises(InputError, match=message):
        check_layout(layout, spec_of(tmp_path, name))


def test_a_dense_model_refuses_expert_parallelism():
    with pytest.raises(InputError, match=r"(?s)a llama model has none.*\n  parallel.ep=1"):
        check_layout(Layout(2, ep=2), make_spec())


def test_flops_count_the_active_experts(tmp_path):
    spec = spec_of(tmp_path, "qwen2_moe")
    experts = spec.layer_blocks[1][-2]
    router, two_experts, shared, gate = 4 * 48, 2 * 3 * 48 * 16, 3 * 48 * 40, 48
    assert experts.flops(10) == 2 * 10 * (router + two_experts + shared + gate)
