"""The Triton head in bf16, at real sizes."""

import pytest
import torch

from megarl.kernels import head_triton
from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors
from tests.support.head import check_head, check_teacher, make_inputs


@pytest.mark.parametrize(
    ("rows", "width", "vocab"),
    [(2500, 1536, 151_936), (700, 3584, 152_064), (333, 576, 49_153), (1, 100, 1003), (0, 64, 99)],
)
@pytest.mark.parametrize("tiling", ["native", "ampere"])
@pytest.mark.parametrize("estimator", ["k3", "exact"])
def test_bf16_against_float64(rows, width, vocab, tiling, estimator, monkeypatch):
    if tiling == "ampere":
        monkeypatch.setattr(head_triton, "_is_hopper", lambda device: False)
    inputs = make_inputs(rows, width, vocab, torch.bfloat16, "cuda")
    check_head(inputs, 2e-4, 6e-3, estimator=estimator, chunk_rows=2304)


@pytest.mark.parametrize(
    ("rows", "width", "teacher_width", "vocab"),
    [(700, 1536, 3584, 151_936), (333, 576, 960, 49_152), (5, 128, 100, 1003)],
)
@pytest.mark.parametrize("tiling", ["native", "ampere"])
@pytest.mark.parametrize("estimator", ["exact", "forward_kl"])
def test_bf16_with_a_teacher(rows, width, teacher_width, vocab, tiling, estimator, monkeypatch):
    if tiling == "ampere":
        monkeypatch.setattr(head_triton, "_is_hopper", lambda device: False)
    inputs = make_inputs(rows, width, vocab, torch.bfloat16, "cuda")
    check_teacher(inputs, teacher_width, 2e-4, 6e-3, estimator=estimator)


@pytest.mark.parametrize("scale", [12.0, 1e3])
def test_bf16_with_targets_far_below_the_likeliest_token(scale):
    check_head(make_inputs(333, 576, 49_153, torch.bfloat16, "cuda", scale), 1e-4 * scale, 1e-2)


@pytest.mark.parametrize(("width", "vocab"), [(1536, 151_936), (3584, 152_064)])
@pytest.mark.parametrize("exact", [False, True])
def test_holds_at_most_3_gib(width, vocab, exact):
    hidden, weight, targets, _ = make_inputs(16_384, width, vocab, torch.bfloat16, "cuda")
    total = torch.zeros_like(weight, dtype=torch.float32)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    head, reference = Head(weight, 0.6), Factors(hidden, weight) if exact else None
    gradient = head.backward(hidden, targets, lambda s, _: s.logprobs.sum(), total, reference)
    assert torch.cuda.max_memory_allocated() - before - gradient.nbytes <= 3 * 2**30
    assert total.any()
