"""Qwen3.5 as it is released, and what is particular to delta nets."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megarl.builtin.tiny_model import tiny_model
from megarl.checkpoint.export import export
from megarl.checkpoint.folder import verify
from megarl.cluster.layout import Layout
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.data.packing import build_pack
from megarl.errors import InputError
from megarl.memory.parameters import parameters
from megarl.models.families import family_named
from megarl.models.folder import weight_files
from megarl.models.recurrence import recurrence_of
from megarl.models.spec import read_spec
from megarl.models.splits import check_layout
from tests.support.families import FAMILIES, FULL, LINEAR, RELEASED, SLIDING, write_family
from tests.support.models import BASE, make_samples, plain_model
from tests.support.processes import megarl, on_ranks, python, read_jsonl
from tests.support.training import stack

TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
TOWER |= {"out_hidden_size": BASE["hidden_size"], "num_position_embeddings": 4}
NEXT_TOKEN = "mtp.layers.0.mlp.experts.0.up_proj.weight"


def write_released(folder, model_type, **changes):
    """A folder with the releases' names and nesting, and a text-only one with the same model."""
    text = write_family(folder / "text", f"{model_type}_text", **changes)
    fields = json.loads((text / "config.json").read_text())
    fields["rope_parameters"] = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = {"model_type": model_type, "text_config": fields, "vision_config": TOWER}
    config["tie_word_embeddings"] = fields.get("tie_word_embeddings", False)
    (folder / "config.json").write_text(json.dumps(config))
    whole = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    tensors = {f"model.visual.{name}": t for name, t in whole.model.visual.state_dict().items()}
    for name, tensor in plain_model(text).named_parameters():
        tensors[name.replace("model.", "model.language_model.")] = tensor.detach()
    save_file(tensors | {NEXT_TOKEN: torch.ones(2, 3)}, folder / "model.safetensors")
    return folder, text


def spec_of(**changes):
    fields = BASE | {"num_hidden_layers": 3} | FAMILIES["qwen3_5_text"] | changes
    return family_named("qwen3_5_text").read(fields, 1)


@pytest.mark.parametrize("model_type", RELEASED)
def test_a_release_is_read_as_its_language_model(model_type, tmp_path):
    folders = write_released(tmp_path, model_type)
    specs = [read_spec(folder, 1) for folder in folders]
    assert specs[0].layer_blocks == specs[1].layer_blocks
    assert replace(specs[0].blind, family=specs[1].family) == specs[1]
    released, text = map(weight_files, folders, specs)
    for name, stored in text.items():
        part = (slice(1, None), slice(2, 9))[: len(stored.shape)]
        assert released[name].open()[:].equal(stored.open()[:]), name
        assert released[name].open()[part].equal(stored.open()[part]), name


@pytest.mark.slow
def test_a_release_trains_and_its_export_loads_in_transformers(world, tmp_path):
    folder, _ = write_released(tmp_path / "model", "qwen3_5_moe", vocab_size=15)
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    run = tmp_path / "run"
    settings = ["run.steps=2", "data.val=[]", "rollout.max_response_tokens=8"]
    settings += ["algorithm.entropy_coef=0.1"]
    megarl("train", "tiny", f"model.path={folder}", f"run.dir={run}", *settings)
    assert max(s["training/rollout_logprob_gap"] for s in read_jsonl(run / "metrics.jsonl")) < 1e-4
    out = tmp_path / "out"
    export(verify(run / "checkpoints/step_2"), out)
    model, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"]
    before = load_file(folder / "model.safetensors")
    for name, after in model.named_parameters():
        assert after.equal(before[name]) == name.startswith("model.visual."), name
        assert after.allclose(before[name], atol=0.05), name
    assert any(NEXT_TOKEN in load_file(path) for path in out.glob("*.safetensors"))


def test_a_shared_prompt_is_read_once_and_hands_on_its_last_tokens():
    samples = make_samples([(1, [2, 1]), (3, [2, 1]), (6, [3]), (6, [1, 2])])
    pack = build_pack([samples[:2], samples[2:4], samples[4:5], samples[5:]], {}, multiple=4)
    bounds, shared = recurrence_of(pack, 3, torch.from_numpy)
    assert shared.order[:7].tolist() == [3, 4, 16, 17, 18, 19, 20]
    assert shared.bounds.host.tolist() == [0, 2, 7]
    assert np.diff(bounds.host).tolist() == [2, 1, 2, 1, 8, 1, 2]
    assert shared.prompt.tolist() == [0, 0, 1, 1, 0, 2, 2]
    assert shared.tails[1:].tolist() == [[0] * 3, *[[0, 1, 2]] * 2, [0] * 3, *[[5, 6, 7]] * 2]


@pytest.mark.parametrize(
    ("recompute", "response", "runs"), [("none", 40, 1), ("selective", 40, 2), ("none", 1, 2)]
)
def test_the_rule_runs_again_where_asked_to_or_where_states_would_pile_up(
    world, recompute, response, runs, tmp_path, monkeypatch
):
    folder = write_family(tmp_path, "qwen3_5_text")
    with stack(world, folder) as s:
        from megarl.models.builders import delta_net
        from megarl.training.actor import Actor

        rule = Mock(wraps=delta_net.delta_rule)
        monkeypatch.setattr(delta_net, "delta_rule", rule)
        (update,) = s.pack(make_samples([(1, [response])] * 4), budget=1000)
        Actor(s.load(recompute=recompute), Algorithm(), Optimizer()).compute_gradients(update)
    assert rule.call_count == runs * len(s.spec.delta_layers)


def tokens_and_heads_of_the_rule(world, folder, **axes):
    with stack(world, folder, **axes) as s:
        from megarl.models.builders import delta_net

        (update,) = s.pack(make_samples([(1, [40])]))
        with patch.object(delta_net, "delta_rule", wraps=delta_net.delta_rule) as rule:
            s.load().score(update.packs, "ours")
    return {tuple(call.args[0].shape[:2]) for call in rule.call_args_list}


@pytest.mark.slow
def test_tp_and_cp_ranks_divide_the_rules_work(tmp_path):
    folder = write_family(tmp_path / "model", "qwen3_5_text")  # with four key heads
    case = tokens_and_heads_of_the_rule, {"folder": folder, "tp": 2, "cp": 2}
    assert on_ranks(4, {"rule": case}, tmp_path)["rule"] == [{(40, 1)}] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": [LINEAR, SLIDING, FULL]}, "with sliding_attention is not implemented"),
        ({"layer_types": [LINEAR, FULL]}, "has 2 entries"),
        ({"layer_types": [LINEAR] * 3}, "without a full_attention layer"),
        ({"linear_num_value_heads": 6}, "linear_num_key_heads=4 must divide the 6"),
        ({"linear_conv_kernel_dim": 0}, "must be positive"),
        ({"attn_output_gate": False}, "attn_output_gate=False is not implemented"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type=sigmoid is not implemented"),
    ],
)
def test_what_would_change_the_maths_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        spec_of(**changes)


@pytest.mark.parametrize("axes", [{"tp": 4}, {"tp": 2, "cp": 2}])
def test_each_rank_needs_a_key_head(axes):
    with pytest.raises(InputError, match="key head"):
        check_layout(Layout(ranks=4, **axes), spec_of(linear_num_key_heads=2))


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B-Thinking"])
def test_the_plan_counts_a_real_models_parameters(shared_data, name):
    folder = shared_data / "model_configs" / name
    whole = AutoModelForCausalLM if "Next" in name else AutoModelForImageTextToText
    with torch.device("meta"):
        model = whole.from_config(AutoConfig.from_pretrained(folder))
    assert parameters(read_spec(folder, 1)) == pytest.approx(model.num_parameters(), rel=1e-4)


WITH_BROKEN_FLA = """
import sys, types, torch
from pathlib import Path
from megarl.models.spec import read_spec
from megarl.verify.plain import PlainModel

def kernel(q, k, v, g, beta, **options):
    raise SystemExit("fla-core was called")

rule = types.ModuleType("fla.ops.gated_delta_rule")
rule.chunk_gated_delta_rule = rule.fused_recurrent_gated_delta_rule = kernel
sys.modules |= {"fla": types.ModuleType("fla"), rule.__name__: rule}
from transformers.integrations import hub_kernels
vars(hub_kernels).get("_PACKAGE_SUPPORTED_DEVICES", {}).clear()  # as in 5.17
folder = Path(sys.argv[1])
plain = PlainModel(folder, read_spec(folder, 8), torch.float32, 1.0, torch.device("cpu"))
print(plain._model(torch.tensor([[3, 4, 5]])).logits.isfinite().all())
"""


def test_the_plain_model_leaves_fla_alone(tmp_path):
    done = python("-c", WITH_BROKEN_FLA, write_family(tmp_path, "qwen3_5_text"))
    assert done.stdout == "tensor(True)\n", done.stderr
