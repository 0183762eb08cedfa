"""The attention kernel for each kind of card, on a faked GPU that has Transformer Engine."""

import os

import pytest
import torch

from megarl.config.schema import Model
from megarl.models import backend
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
