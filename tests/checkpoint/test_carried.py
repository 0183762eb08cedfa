"""An export has the names of the files that the run began with, and their untrained tensors."""

import json

import torch
from safetensors.torch import load_file, save_file

from megarl.checkpoint.export import export
from megarl.checkpoint.folder import Team, newest_whole
from megarl.models.families.llama import Llama
from tests.support.checkpoints import assert_equal, save, training
from tests.support.models import BASE, write_model


def all_tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def test_a_nested_model_keeps_its_names_and_its_tower(world, tmp_path, monkeypatch):
    monkeypatch.setattr(Llama, "text_prefixes", ("model.language_model.",))
    monkeypatch.setattr(Llama, "carried_prefixes", ("model.visual.",))
    plain = all_tensors(write_model(tmp_path / "plain"))
    tensors = {k.replace("model.", "model.language_model."): t for k, t in plain.items()}
    tensors["model.visual.patch.weight"] = torch.randn(5, 3, 2).bfloat16()
    tensors["model.visual.scale"] = torch.tensor(3)
    folder = tmp_path / "model"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "text_config": BASE}))

    with training(world, folder) as t:
        saver = t.saver(tmp_path / "checkpoints")
        (folder / "model.safetensors").unlink()
        save(saver, 1, t.models)
    checkpoint, _ = newest_whole(tmp_path / "checkpoints", Team())
    export(checkpoint, tmp_path / "export", "float32")

    assert_equal(all_tensors(tmp_path / "export"), tensors)
    index = json.loads((tmp_path / "export" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
