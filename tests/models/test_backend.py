"""The attention kernel for each kind of card, on a faked GPU that has Transformer Engine."""

import pytest
import torch

from megarl.config.schema import Model
from megarl.models import backend


@pytest.mark.parametrize(("major", "uses_te"), [(8, False), (9, True), (10, True), (12, False)])
def test_transformer_engine_attends_only_where_cudnn_takes_packs(major, uses_te, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(backend, "_te_obstacle", lambda *arguments: None)
    monkeypatch.setattr(backend.megatron_patches, "apply", lambda **options: None)
    chosen = backend.choose_backend(Model(path=""), torch.device("cuda"))
    assert chosen.name == "te"
    assert chosen.attention == ("Transformer Engine" if uses_te else "FlashAttention (torch)")


@pytest.mark.parametrize(
    ("major", "head_dim", "uses_te"), [(9, 256, True), (10, 128, True), (10, 192, False)]
)
def test_only_hopper_gives_wide_heads_to_cudnn(major, head_dim, uses_te, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    kernel = backend.kernel_for_heads("Transformer Engine", head_dim)
    assert kernel == ("Transformer Engine" if uses_te else "FlashAttention (torch)")
