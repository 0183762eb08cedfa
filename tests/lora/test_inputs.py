"""PEFT folders and settings as users give them, and the plan."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.cluster.layout import Layout
from megarl.config.load import load_config
from megarl.config.lora import Lora
from megarl.errors import InputError
from megarl.locations import model_folder
from megarl.memory.hardware import GIB, Hardware, usual_card
from megarl.memory.host import checkpoint_bytes
from megarl.memory.layouts import open_layouts
from megarl.memory.placement import placements
from megarl.memory.workload import Workload, read_workload
from megarl.models.adapters import (
    Adapter,
    check_stages,
    choose_adapters,
    matrices,
    sites,
    trained_layers,
)
from megarl.models.folder import weight_files
from megarl.models.merged import MergedFiles
from megarl.models.peft_folder import CONFIG, WEIGHTS, read_start
from megarl.models.spec import read_spec
from megarl.preparation import prepare
from tests.support.families import write_family
from tests.support.lora import peft_model, write_adapters
from tests.support.models import make_spec
from tests.support.processes import megarl

DOWN = "base_model.model.model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("base"), "llama")


def read(base, folder):
    return read_start(Lora(path=str(folder)), read_spec(base, 1))


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "bias=all"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, {}, "peft_type=IA3"),
        ({"from_the_future": 1}, {}, "from_the_future"),
        ({"lora_alpha": "8"}, {}, "the alpha '8'"),
        ({"lora_alpha": 0}, {}, "the alpha 0"),
        ({"alpha_pattern": {"(": 1}}, {}, "malformed pattern"),
        ({"r": 4}, {}, "has rank 3, and adapter_config.json says 4"),
        ({"alpha_pattern": {"k_proj": 1}}, {}, "q_proj and .*k_proj differ"),
        ({}, {"lm_head.lora_A.weight": (3, 48), "lm_head.lora_B.weight": (101, 3)}, "lm_head"),
        ({}, {"lm_head.weight": (101, 48)}, "no factor"),
        ({}, {f"{DOWN}.lora_A.weight": (3, 64)}, "Name the model that it was trained on"),
    ],
)
def test_what_a_folder_has_and_megarl_lacks_is_refused(base, tmp_path, fields, tensors, message):
    write_adapters(base, tmp_path)
    config = json.loads((tmp_path / CONFIG).read_text())
    (tmp_path / CONFIG).write_text(json.dumps(config | fields))
    more = {name: torch.ones(shape) for name, shape in tensors.items()}
    save_file(load_file(tmp_path / WEIGHTS) | more, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match=f"model.lora.path: .*{message}"):
        read(base, tmp_path)


def test_untrained_adapters_on_a_tower_are_left_out(base, tmp_path):
    expected = read(base, write_adapters(base, tmp_path)).adapters
    tower = "base_model.model.model.visual.blocks.0.attn.qkv"
    more = {f"{tower}.lora_A.weight": torch.ones(3, 8), f"{tower}.lora_B.weight": torch.zeros(8, 3)}
    save_file(load_file(tmp_path / WEIGHTS) | more, tmp_path / WEIGHTS)
    adapters, _, (note,) = read(base, tmp_path)
    assert adapters == expected
    assert "1 untrained adapters" in note


def test_peft_doubles_the_alpha_of_joined_experts_that_its_config_names_apart(tmp_path):
    base = write_family(tmp_path / "base", "mixtral", num_hidden_layers=1)
    write_adapters(base, tmp_path, target_modules=["w1", "w3"], target_parameters=None)
    experts = peft_model(base, tmp_path).get_base_model().model.layers[0].mlp.experts
    expected = Adapter(experts.r["default"], experts.scaling["default"])
    assert list(read(base, tmp_path).adapters.values()) == [expected] == [(6, 5 / 3)]


def test_a_folder_is_no_model_and_names_its_base(tmp_path):
    def notes(setting):
        return " ".join(prepare(load_config("tiny", [setting]), 1).notes)

    config = write_adapters(model_folder("builtin:tiny"), tmp_path) / CONFIG
    with pytest.raises(InputError, match=r"holds only adapters.*model.lora.path"):
        notes(f"model.path={tmp_path}")
    assert "critic.lora is not used" in notes("critic.lora.rank=2")
    for name, is_noted in (("builtin:tiny", False), ("owner/tuned", True)):
        fields = json.loads(config.read_text()) | {"base_model_name_or_path": name}
        config.write_text(json.dumps(fields))
        assert (f"was trained on {name}" in notes(f"model.lora.path={tmp_path}")) == is_noted


def test_an_older_folder_has_an_adapter_for_each_matrix_of_each_expert(tmp_path):
    base = write_family(tmp_path / "base", "mixtral")
    spec = read_spec(base, 1)
    files = weight_files(base, spec)
    tensors = {}
    changes = {}
    for name in sites(spec):
        rows, columns = files[name].shape
        a, b = torch.randn(2, columns), torch.randn(rows, 2)
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        changes[name] = 3 * b @ a
    save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text('{"r": 2, "lora_alpha": 6, "lora_dropout": 0.05}')

    adapters, readers, notes = read(base, tmp_path)
    assert "lora_dropout" in notes[0]
    merged = MergedFiles(spec, files, adapters, lambda name: readers[name](), torch.float32)
    for name, change in changes.items():
        expected = files[name].open()[1:] + change[1:]
        assert torch.allclose(merged.rows(name, 1, len(change) - 1), expected, atol=1e-5), name


def test_targets_go_by_the_ends_of_names():
    spec = make_spec(layers=2)
    chosen = choose_adapters(Lora(rank=4, alpha=8, targets=["v_proj", "1.mlp.up_proj"]), spec)
    names = ["0.self_attn.v_proj", "1.self_attn.v_proj", "1.mlp.up_proj"]
    assert chosen == {f"model.layers.{name}": Adapter(4, 2.0) for name in names}
    with pytest.raises(InputError, match=r"lm_head can't be adapted\. Choose from down_proj, "):
        choose_adapters(Lora(rank=4, targets=["lm_head"]), spec)


def test_a_router_is_adapted_only_by_name_and_can_be_frozen():
    model = "model.path=builtin:tiny-moe"
    spec = read_spec(model_folder("builtin:tiny-moe"), 1)
    routers = choose_adapters(Lora(rank=4, targets=["gate"]), spec)
    assert routers.keys() == matrices(spec).keys() - choose_adapters(Lora(rank=4), spec).keys()
    settings = [model, "model.lora={rank: 4, targets: [gate]}", "algorithm.freeze_router=true"]
    with pytest.raises(InputError, match="No adapter trains"):
        prepare(load_config("tiny", settings), 1)


def test_every_pipeline_stage_needs_an_adapter():
    spec = make_spec(layers=4)
    last = trained_layers(choose_adapters(Lora(rank=4, targets=["3.mlp.up_proj"]), spec))
    check_stages(last, spec, Layout())
    with pytest.raises(InputError, match="layers 0 to 1"):
        check_stages(last, spec, Layout(2, pp=2))


@pytest.mark.parametrize("learner", ["model", "critic"])
def test_the_plan_leaves_no_stage_without_an_adapter(learner):
    spec = make_spec(layers=4)
    lora = f"{learner}.lora={{rank: 4, targets: [0.mlp.up_proj, 3.mlp.up_proj]}}"
    hardware = Hardware(4, 80 * GIB, usual_card(80 * GIB))

    def work(*settings):
        config = load_config("tiny", ["algorithm.name=ppo", lora, *settings])
        return Workload(config, spec, spec.as_critic())

    assert {layout.pp for layout in open_layouts(work(), hardware, {})} == {1, 2}
    with pytest.raises(InputError, match="No adapter trains in layers 1 to 1"):
        placements(work("parallel.pp=4"), hardware, {"pp": 4})


def test_the_plan_counts_what_peft_trains(base, tmp_path):
    count = sum(map(torch.numel, load_file(write_adapters(base, tmp_path) / WEIGHTS).values()))
    settings = [f"model={{path: {base}, lora: {{rank: 3}}}}", "algorithm.kl.coef=0.1"]
    work = read_workload(load_config("tiny", settings))
    assert checkpoint_bytes(work) == 12 * count
    assert work.own_parameters("reference", Layout()) == 0


@pytest.mark.slow
def test_the_plan_suggests_adapters_that_then_fit(tmp_path):
    config = {"model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 3584}
    config |= {"num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 152_064}))
    plan = ["plan", "gsm8k_grpo", f"model.path={tmp_path}", "--gpus=1", "--gpu-memory=24"]
    assert "model.lora.rank=32, which trains adapters" in megarl(*plan, status=1).stdout
    assert "with adapters of 80.7M" in megarl(*plan, "model.lora.rank=32").stdout  # as peft counts
