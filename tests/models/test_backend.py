"""The attention kernel for each kind of card, on a faked GPU that has Transformer Engine."""

import os
from dataclasses import replace

import pytest
import torch

from megarl.config.schema import Model
from megarl.models import backend
from megarl.models.folder import weight_files
from tests.support.models import write_model
from tests.support.training import stack

TE = "Transformer Engine"
FLASH = "FlashAttention (torch)"


@pytest.mark.parametrize(("major", "uses_te"), [(8, False), (9, True), (10, True), (12, False)])
def test_transformer_engine_attends_only_where_cudnn_takes_packs(major, uses_te, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(backend, "_te_obstacle", lambda *arguments: None)
    monkeypatch.setattr(backend.megatron_patches, "apply", lambda **options: None)
    chosen = backend.choose_backend(Model(path=""), torch.device("cuda"))
    assert chosen.name == "te"
    assert chosen.attention == (TE if uses_te else FLASH)


@pytest.mark.parametrize(
    ("major", "usual", "head_dim", "window", "kernel"),
    [
        (9, TE, 128, None, "Triton"),
        (9, FLASH, 64, None, "Triton"),
        (9, "SDPA (torch)", 64, None, "SDPA (torch)"),
        (9, TE, 128, 4096, FLASH),
        (10, TE, 128, 512, FLASH),
        (9, TE, 96, None, TE),
        (9, TE, 256, None, FLASH),
        (10, TE, 128, None, TE),
        (10, TE, 192, None, FLASH),
        (8, FLASH, 128, None, FLASH),
    ],
)
def test_a_layers_kernel_suits_its_card_and_heads(
    major, usual, head_dim, window, kernel, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert backend.kernel_for(usual, head_dim, window) == kernel


def test_a_model_forbids_the_fallback_whatever_the_environment_says(world, tmp_path, monkeypatch):
    names = ["NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"]
    for name, value in zip(names, "101", strict=True):
        monkeypatch.setenv(name, value)
    with stack(world, write_model(tmp_path)) as s:
        from megarl.models.gpt import build_chunks

        build_chunks(s.spec, s.backend, s.groups)
    assert [os.environ[name] for name in names] == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("major", "quack", "settings", "is_fused"),
    [
        (9, "0.6.3", {}, True),
        (9, "0.6.3", {"backend": "torch"}, True),
        (9, "0.6.3", {"fused_mlp": False}, False),
        (9, "0.6.3", {"fp8": True}, False),
        (9, "0.6.3", {"dtype": "float32"}, False),
        (9, "0.7.0", {}, False),
        (8, "0.6.3", {}, False),
        (10, "0.6.3", {}, False),
    ],
)
def test_quack_runs_only_where_it_was_tested(
    major, quack, settings, is_fused, tmp_path, monkeypatch
):
    record = tmp_path / f"quack_kernels-{quack}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: quack-kernels\nVersion: {quack}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(backend, "_te_obstacle", lambda *arguments: None)
    monkeypatch.setattr(backend.megatron_patches, "apply", lambda **options: None)
    chosen = backend.choose_backend(Model(path="", **settings), torch.device("cuda"))
    assert chosen.fused_mlp == is_fused


@pytest.mark.parametrize(("width", "is_fused"), [(1024, True), (512, False), (1032, False)])
def test_only_a_wide_aligned_mlp_without_adapters_is_fused(world, tmp_path, width, is_fused):
    with stack(world, write_model(tmp_path, intermediate_size=width)) as s:
        from megarl.training.adapted_network import Base
        from megarl.training.network import Network

        offered = replace(s.backend, fused_mlp=True)
        arguments = s.spec, weight_files(tmp_path, s.spec), offered, s.groups, 1.0
        assert Network(*arguments).has_fused_mlp == is_fused
        assert not Base(*arguments).network.has_fused_mlp
        assert not s.load().has_fused_mlp
