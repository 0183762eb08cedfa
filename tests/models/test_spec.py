import json
from math import prod

import pytest
from safetensors.torch import load_file, save_file

from megarl.errors import InputError
from megarl.models.folder import find_model, weight_files
from megarl.models.spec import read_spec
from megarl.models.table import tensor_shapes
from tests.support.models import BASE, make_spec, write_model

CHUNKS = {"dual_chunk_attention_config": {"chunk_size": 80, "local_size": 16}}


def spec_of(folder, tokens, **fields):
    (folder / "config.json").write_text(json.dumps(BASE | fields))
    return read_spec(folder, tokens)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "llama", "num_local_experts": 8}, "num_local_experts=8"),
        ({"model_type": "gemma2"}, "model_type=gemma2 .* one of these types: .*, llama, "),
        ({"model_type": "__init__"}, "model_type=__init__"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "granite", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling=0 must be a positive"),
        ({"model_type": "granite", "attention_multiplier": None}, "attention_multiplier=None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type dynamic"),
        ({"rope_parameters": {"mrope_section": [1]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "lacks the field 'factor'"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma3_text", "hidden_activation": "gelu"}, "hidden_activation=gelu"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_theta": 9}}, "must have the sections"),
        ({"model_type": "olmo3", "sliding_window": None}, "no layer has a sliding_window"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have an entry"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "type yarn"),
        ({"hidden_size": "wide"}, "malformed"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, fields, name):
    with pytest.raises(InputError, match=name):
        spec_of(tmp_path, 1, **fields)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "qwen2", **CHUNKS}, "dual_chunk_attention_config"),
        ({"max_position_embeddings": 64}, "max_position_embeddings"),
    ],
)
def test_a_length_limit_is_accepted_while_sequences_fit(tmp_path, fields, name):
    for_engine = spec_of(tmp_path, 64, **fields).engine_config()
    assert "dual_chunk_attention_config" not in for_engine
    with pytest.raises(InputError, match=f"{name}.* limits sequences to 64 tokens"):
        spec_of(tmp_path, 65, **fields)


@pytest.mark.parametrize(
    ("name", "billions", "head_dim"),
    [
        ("Qwen2.5-0.5B-Instruct", 0.49, 64),
        ("Qwen2.5-1.5B", 1.54, 128),
        ("DeepSeek-R1-Distill-Qwen-1.5B", 1.78, 128),
        ("Qwen2.5-7B", 7.62, 128),
        ("Qwen2.5-32B", 32.76, 128),
        ("Qwen3-0.6B", 0.60, 128),
        ("Qwen3-8B", 8.19, 128),
        ("Llama-3.1-8B", 8.03, 128),
        ("Qwen3-30B-A3B", 30.53, 128),
        ("Qwen3-235B-A22B", 235.09, 128),
        ("Mixtral-8x7B-v0.1", 46.70, 128),
        ("GLM-4.5-Air", 106.85, 128),
    ],
)
def test_real_configs_give_the_published_sizes(shared_data, name, billions, head_dim):
    spec = read_spec(shared_data / "model_configs" / name, 25_000)
    assert round(sum(map(prod, tensor_shapes(spec).values())) / 1e9, 2) == billions
    assert spec.head_dim == head_dim


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 3}, r"layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1\."),
        ({"intermediate_size": 64}, r"has shape \(72, 48\)"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_weights_that_the_config_does_not_explain(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        weight_files(write_model(tmp_path), spec_of(tmp_path, 1, **fields))


def test_a_tied_head_saved_twice_is_accepted_and_a_cut_file_is_not(tmp_path):
    spec = read_spec(write_model(tmp_path, tie_word_embeddings=True), 1)
    path = tmp_path / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    assert weight_files(tmp_path, spec).keys() == tensors.keys()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="download them again"):
        weight_files(tmp_path, spec)


def test_a_wrong_folder(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        find_model(str(tmp_path))
    with pytest.raises(InputError, match="neither a folder nor a name"):
        find_model(str(tmp_path / "absent"))


def test_flops_by_hand():
    spec = make_spec(layers=2, hidden=10, ffn=20, heads=4, kv_heads=2, head_dim=5, vocab=100)
    matrices = 10 * 20 + 2 * 10 * 10 + 20 * 10 + 3 * 10 * 20
    attention = 2 * 2 * 20 * 8 * 8 / 2  # two products, of which the causal mask leaves half
    assert spec.flops(8, 3) == 2 * (2 * matrices * 8 + attention) + 2 * 10 * 100 * 3
