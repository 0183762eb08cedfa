"""What one layout of experts saves, any other continues, and an export has the files' names."""

import pytest
import torch
from safetensors.torch import load_file

from megarl.checkpoint.export import export
from megarl.checkpoint.folder import verify
from tests.support.checkpoints import assert_equal, save, training
from tests.support.families import write_family
from tests.support.processes import on_ranks

OFFLOADED = {"offload": ["gradients", "optimizer", "actor", "critic", "reference"]}
SAVED = {  # on four ranks. GLM's first stage has no experts
    "granitemoe": {"ep": 2, "etp": 2},
    "glm4_moe": {"ep": 2, "pp": 2, "freeze_router": True, "memory": OFFLOADED},
}
RESUMED = {  # and on one rank
    "granitemoe": {"ep": 2, "tp": 2, "sequence_parallel": True, "memory": OFFLOADED},
    "glm4_moe": {"etp": 2, "pp": 2, "freeze_router": True},
}
ROUTER = "model.layers.2.mlp.gate.weight"
BIAS = "model.layers.2.mlp.gate.e_score_correction_bias"


def unbroken(world, model, root, **arguments):
    """Saves before any step and after one, and then takes a second."""
    with training(world, model, **arguments) as t:
        saver = t.saver(root)
        assert save(saver, 0, t.models).error is None
        t.step()
        assert save(saver, 1, t.models).error is None
        return t.weights(), t.step(), t.weights()


def resumed(world, model, root, **arguments):
    with training(world, model, **arguments) as t:
        t.resume(root)
        return t.weights(), t.step(), t.weights()


def tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    return {
        family: {"model": write_family(root / family, family), "root": root / f"{family}-saved"}
        for family in SAVED
    }


@pytest.fixture(scope="module")
def results(world, places, tmp_path_factory):
    calls = {}
    for family, place in places.items():
        calls[family, "unbroken"] = unbroken, place | SAVED[family]
        calls[family, "resumed"] = resumed, place | RESUMED[family]
    return on_ranks(4, calls, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("family", SAVED)
def test_another_layout_takes_the_same_next_step(world, results, places, family):
    before, metrics, after = results[family, "unbroken"][0]
    alone = resumed(world, **places[family], freeze_router="freeze_router" in SAVED[family])
    for loaded, found, stepped in [*results[family, "resumed"], alone]:
        assert_equal(loaded, before)
        assert found == pytest.approx(metrics, rel=1e-4, abs=1e-6)
        for key, expected in after.items():
            change = (expected - before[key]).norm()
            rounding = torch.finfo().eps * expected.norm()
            assert (stepped[key] - expected).norm() <= 1e-4 * change + rounding, key


@pytest.mark.parametrize("family", SAVED)
def test_an_export_has_the_names_and_values_of_the_files(results, places, family, tmp_path):
    root = places[family]["root"]
    export(verify(root / "step_0"), tmp_path / "untrained")
    assert_equal(tensors(tmp_path / "untrained"), tensors(places[family]["model"]))
    export(verify(root / "step_1"), tmp_path / "trained")
    weights = results[family, "unbroken"][0][0]
    actor = {k.split("/")[2]: t for k, t in weights.items() if k.startswith("actor")}
    assert_equal(tensors(tmp_path / "trained"), actor)


def test_only_a_frozen_router_and_the_bias_stay_as_they_were(results, places):
    source = tensors(places["glm4_moe"]["model"])
    _, _, after = results["glm4_moe", "unbroken"][0]
    unchanged = {name for name in source if after[f"actor/weight/{name}"].equal(source[name])}
    assert unchanged == {name for name in source if ".mlp.gate." in name} >= {ROUTER, BIAS}


def test_a_frozen_router_can_learn_after_a_resume(world, results, places):
    before, _, after = resumed(world, **places["glm4_moe"])
    assert not after[f"actor/weight/{ROUTER}"].equal(before[f"actor/weight/{ROUTER}"])


def test_the_bias_stays_float32_in_a_bfloat16_run(world, places, tmp_path):
    place = places["glm4_moe"] | {"root": tmp_path / "saved", "dtype": "bfloat16"}
    before, metrics, after = unbroken(world, **place, memory=OFFLOADED)
    again = resumed(world, **place, memory=OFFLOADED)
    assert_equal(again[0], before)
    assert again[1] == metrics
    assert_equal(again[2], after)
    export(verify(tmp_path / "saved/step_1"), tmp_path / "out")
    exported = tensors(tmp_path / "out")
    assert exported[ROUTER].dtype == torch.bfloat16
    assert_equal({BIAS: exported[BIAS]}, {BIAS: tensors(place["model"])[BIAS]})
