"""Each patch is needed: the same work passes with it, and fails without it."""

import importlib.metadata
import pkgutil
import re

import pytest
import torch

import megatron_patches
from megarl.cluster.world import join_world
from tests.support.models import make_samples, write_model
from tests.support.processes import launch, python
from tests.support.training import assert_same_update, megarl_update, plain_update, stack

SAMPLES = make_samples([(5, [1, 17, 8]), (12, [3, 30, 9, 21])])
# The ranks that each patch matters on, and how Megatron fails without it.
FAILURES = {
    "cpu_device": (1, "CUDA|NVIDIA"),
    "cpu_random": (1, "CUDA|NVIDIA"),
    "cpu_tensor_type": (1, "Wrapped parameters must be"),
    "weight_gradient": (1, "gradient_accumulation_fusion"),
    "pipeline_shapes": (2, "(?i)size|shape|length"),
}


def update(folder, without):
    megatron_patches._applied.add(without)
    with join_world() as world:
        axes = {"pp": 2, "vpp": 2} if world.size == 2 else {}
        ours = megarl_update(world, folder, folder, SAMPLES, {}, recompute=True, **axes)
        if world.rank == 0:
            assert_same_update(ours, plain_update(folder, folder, SAMPLES, {}))


@pytest.fixture(scope="module")
def folder(world, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)
    for ranks in (1, 2):
        done = launch(ranks, update, folder, None)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("patch", FAILURES)
def test_an_update_fails_without(folder, patch):
    ranks, symptom = FAILURES[patch]
    done = launch(ranks, update, folder, patch, timeout=60)
    assert done.returncode != 0
    assert re.search(symptom, done.stderr), done.stderr


@pytest.mark.parametrize("hidden", [True, False])
def test_a_broken_transformer_engine_stops_megatron_unless_hidden(tmp_path, hidden):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('built for another CUDA')")
    code = f"import megatron_patches as p; p.apply(gpu=False, transformer_engine={not hidden})"
    done = python("-c", code, cwd=tmp_path)
    assert (done.returncode == 0) == hidden == ("another CUDA" not in done.stderr)


def embed(without):
    megatron_patches._applied.add(without)
    megatron_patches.apply(gpu=False, transformer_engine=False)
    from megatron.core.tensor_parallel import layers

    weight = torch.ones(1000, 4, requires_grad=True)
    layers.F.embedding(torch.tensor([3, 3, 5]), weight).sum().backward()
    print("sparse" if weight.grad.is_sparse else "dense")


@pytest.mark.parametrize(("without", "layout"), [(None, "sparse"), ("sparse_embedding", "dense")])
def test_the_embeddings_gradient_has_only_a_packs_rows(without, layout):
    assert launch(1, embed, without).stdout.strip() == layout


def test_no_patch_lacks_a_test():
    patches = {module.name for module in pkgutil.iter_modules(megatron_patches.__path__)}
    assert patches == {*FAILURES, "hide_transformer_engine", "sparse_embedding"}


def test_an_untested_version_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.17.0")
    with pytest.raises(megatron_patches.UntestedMegatronError, match=r"megatron-core==0\.16\.1"):
        megatron_patches.apply(gpu=False, transformer_engine=False)


def test_torchs_own_factories_still_follow_the_default_device(world, folder):
    with stack(world, folder), torch.device("meta"):
        assert torch.zeros(1).is_meta
        assert torch.tensor([1.0]).is_meta
