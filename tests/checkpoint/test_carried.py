"""An export has the names of the files that the run began with, and their untrained tensors."""

import json

import pytest
import torch
from safetensors.torch import save_file

from megarl.checkpoint.export import export
from megarl.checkpoint.folder import Team, newest_whole
from tests.support.checkpoints import assert_equal, save, training, without
from tests.support.families import FAMILIES, MIXTURES, write_family
from tests.support.images import SEEING, write_seeing
from tests.support.models import plain_model
from tests.support.quantized import FP8, all_tensors, in_fp8, write_copy


def exported(world, folder, root, dtype="float32", **settings):
    """The export of a run whose model's files went away before its checkpoint."""
    with training(world, folder, dtype=dtype, **settings) as t:
        saver = t.saver(root / "checkpoints")
        for path in folder.glob("*.safetensors"):
            path.unlink()
        save(saver, 1, without(t.models, "critic"))
    checkpoint, _ = newest_whole(root / "checkpoints", Team())
    export(checkpoint, root / "export", dtype)
    return root / "export"


QUICK = ["gemma3", "phi3", "gpt_oss"]
OTHERS = [name for name in FAMILIES | MIXTURES if name not in QUICK]
SLOW = [(write_family, name) for name in OTHERS] + [(write_seeing, name) for name in SEEING]


@pytest.mark.parametrize(
    ("write", "name"),
    [(write_family, name) for name in QUICK]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW],
)
def test_transformers_loads_the_same_model_from_an_export(world, write, name, tmp_path):
    folder = write(tmp_path / "model", name)
    expected = {key: tensor.clone() for key, tensor in plain_model(folder).state_dict().items()}
    assert_equal(plain_model(exported(world, folder, tmp_path)).state_dict(), expected)


@pytest.mark.parametrize("offload", ["none", ["optimizer"]])
def test_bfloat16_training_keeps_a_delta_nets_float32_vectors(world, offload, tmp_path):
    source = write_family(tmp_path / "source", "qwen3_5_text")
    vectors = ("A_log", "dt_bias", "linear_attn.norm.weight")
    tensors = all_tensors(source)
    tensors = {name: t if name.endswith(vectors) else t.bfloat16() for name, t in tensors.items()}
    folder = write_copy(source, tmp_path / "model", tensors)
    out = exported(world, folder, tmp_path, "bfloat16", memory={"offload": offload})
    assert_equal(all_tensors(out), tensors)


def test_an_export_keeps_the_released_names_and_the_tower(world, tmp_path):
    folder = write_family(tmp_path / "model", "gemma3")
    text = all_tensors(write_family(tmp_path / "text", "gemma3_text"))
    tensors = {f"language_model.{name}": tensor for name, tensor in text.items()}
    tensors["vision_tower.vision_model.patch.weight"] = torch.randn(5, 3, 2).bfloat16()
    tensors["multi_modal_projector.scale"] = torch.tensor(3)
    save_file(tensors, folder / "model.safetensors")

    out = exported(world, folder, tmp_path)
    assert_equal(all_tensors(out), tensors)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()


def test_an_fp8_model_is_exported_widened_with_its_next_token_layer(world, tmp_path):
    source = write_family(tmp_path / "source", "deepseek_v3")
    tensors = all_tensors(source) | {"model.layers.2.eh_proj.weight": torch.randn(48, 96)}
    files, values = in_fp8(tensors)
    folder = write_copy(source, tmp_path / "model", files, quantization_config=FP8)

    out = exported(world, folder, tmp_path)
    carried = {"model.layers.2.eh_proj.weight": values["model.layers.2.eh_proj.weight"]}
    assert_equal(all_tensors(out), {name: t.float() for name, t in values.items()} | carried)
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    assert plain_model(out).get_parameter(name).equal(values[name].float())
