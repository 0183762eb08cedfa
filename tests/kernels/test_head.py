"""Both forms of the head. Without a GPU, the Triton one runs under Triton's interpreter."""

import math

import pytest
import torch

from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors
from tests.support.head import check_head, check_teacher, make_inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
both = pytest.mark.parametrize("triton", [False, True], ids=["torch", "triton"])


def from_logits(logits, temperature=1.0, **options):
    """A head and hidden rows whose product is exactly `logits`."""
    logits = torch.tensor(logits, device=DEVICE)
    return Head(logits.T.contiguous(), temperature, **options), torch.eye(
        len(logits), device=DEVICE
    )


def ids(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@both
@pytest.mark.parametrize(
    ("rows", "width", "vocab", "estimator"),
    [
        (37, 53, 1003, "k1"),
        (70, 33, 129, "k2"),
        (70, 33, 300, "exact"),
        (0, 16, 50, "exact"),
        (1, 7, 5, "k3"),
        (0, 16, 50, "k3"),
        pytest.param(3, 8, 151_936, "k3", marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients_match_float64(triton, rows, width, vocab, estimator):
    inputs = make_inputs(rows, width, vocab, device=DEVICE)
    check_head(inputs, 3e-5, 1e-4, estimator=estimator, triton=triton, chunk_rows=67)


@both
@pytest.mark.parametrize("estimator", ["k1", "exact"])
def test_targets_far_below_the_likeliest_token(triton, estimator):
    inputs = make_inputs(60, 16, 700, device=DEVICE, scale=12.0)  # 20 to 120 below
    check_head(inputs, 1e-4, 1e-4, estimator=estimator, triton=triton)


@pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu covers it in bf16")
@pytest.mark.parametrize(("rows", "estimator"), [(2100, "k3"), (140, "exact")])
def test_hopper_tiling(monkeypatch, rows, estimator):
    from megarl.kernels import head_triton

    monkeypatch.setattr(head_triton, "FLOAT32", head_triton.HOPPER)  # the interpreter has no bf16
    inputs = make_inputs(rows, 72, 200)
    inputs[3][1, 9:] = 0
    check_head(inputs, 2e-5, 1e-4, estimator=estimator, triton=True)


@both
def test_logits_of_ten_thousand(triton):
    logits = torch.full((4, 300), -1e4, device=DEVICE)
    logits[0, 7] = logits[1, :2] = logits[1, 299] = logits[2, 0] = 1e4
    logits[2, 200] = 1e4 - 1
    noise = make_inputs(4, 4, 300, device=DEVICE)[3]
    inputs = torch.eye(4, device=DEVICE), logits.T.contiguous(), ids(7, 299, 200, 5), noise
    check_head(inputs, 1e-5, 1e-3, temperature=1.0, triton=triton)
    head, hidden = from_logits(logits.tolist(), triton=triton)
    assert head.score(hidden, ids(8, 8, 8, 8)).logprobs[0] == -2e4


@both
def test_the_empty_tail_of_a_tile_is_no_logit(triton):
    head, hidden = from_logits([[-20.0] * 1000], triton=triton)
    scores = head.score(hidden, ids(999))
    assert scores.logprobs.item() == pytest.approx(-6.9078, abs=1e-4)
    assert scores.entropy.item() == pytest.approx(6.9078, abs=1e-4)


@both
def test_temperature_divides_the_logits(triton):
    head, hidden = from_logits([[0.0, math.log(2)]], 0.5, triton=triton)
    assert head.score(hidden, ids(1)).logprobs.item() == pytest.approx(-0.2231, abs=1e-4)


@both
@pytest.mark.parametrize(("estimator", "value"), [("k1", -0.6931), ("k2", 0.2402), ("k3", 0.3069)])
def test_kl_by_hand(triton, estimator, value):
    head, hidden = from_logits([[0.0, 0.0]], estimator=estimator, triton=triton)
    reference = torch.zeros(1, device=DEVICE)  # ln 2 above the log-prob
    assert head.score(hidden, ids(0), reference).kl.item() == pytest.approx(value, abs=1e-4)


@both
@pytest.mark.parametrize("gap", [-100.0, 100.0])
def test_a_huge_kl_is_clamped_and_has_no_gradient(triton, gap):
    head, hidden = from_logits([[0.0, 1.0]], triton=triton)
    reference = head.score(hidden, ids(0)).logprobs + gap
    total = torch.zeros_like(head.weight)
    gradient = head.backward(hidden, ids(0), lambda s, _: s.kl.sum(), total, reference)
    assert head.score(hidden, ids(0), reference).kl.item() == 10
    assert not gradient.any()
    assert not total.any()


@both
def test_exact_kl_by_hand(triton):
    head, hidden = from_logits([[0.0, math.log(3)]], estimator="exact", triton=triton)
    even = Factors(hidden, torch.full_like(head.weight, 7.0))
    expected = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert head.score(hidden, ids(0), even).kl.item() == pytest.approx(expected, abs=1e-6)
    assert head.score(hidden, ids(0), Factors(hidden, head.weight)).kl.item() == 0


@both
def test_a_frozen_weight_skips_its_product(triton, monkeypatch):
    hidden, weight, targets, _ = make_inputs(5, 16, 50, device=DEVICE)
    head = Head(weight, triton=triton)

    def loss(scores, _):
        return scores.logprobs.sum()

    expected = head.backward(hidden, targets, loss, torch.zeros_like(weight))
    monkeypatch.delattr("megarl.kernels.head.add_product")
    assert head.backward(hidden, targets, loss, None).equal(expected)


@both
@pytest.mark.parametrize("estimator", ["exact", "forward_kl"])
@pytest.mark.parametrize(("rows", "width", "scale"), [(20, 75, 2.0), (9, 8, 12.0), (0, 8, 2.0)])
def test_a_teacher_of_another_width_matches_float64(triton, estimator, rows, width, scale):
    inputs = make_inputs(rows, 33, 300, device=DEVICE, scale=scale)
    options = {"estimator": estimator, "triton": triton, "chunk_rows": 24}
    check_teacher(inputs, width, 1.5e-5 * scale, 1e-4, scale=scale, **options)


@pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu covers it in bf16")
@pytest.mark.parametrize("estimator", ["exact", "forward_kl"])
def test_a_teacher_in_hoppers_tiling(monkeypatch, estimator):
    from megarl.kernels import head_triton

    monkeypatch.setattr(head_triton, "FLOAT32", head_triton.HOPPER)
    check_teacher(make_inputs(5, 72, 200), 136, 2e-5, 1e-4, estimator=estimator, triton=True)


@both
@pytest.mark.parametrize(
    ("estimator", "value", "gradient"),
    [("exact", 0.0940, [0.0530, 0.0210, -0.0740]), ("forward_kl", 0.1399, [0.1, 0.05, -0.15])],
)
def test_a_teachers_unlikely_tokens_count(triton, estimator, value, gradient):
    """A forward sum over the teacher's top two would be -0.1374."""
    actor = [math.log(p) for p in (0.6, 0.35, 0.05)]
    head, hidden = from_logits([actor], estimator=estimator, triton=triton)
    teacher = Factors(hidden, torch.tensor([[0.5], [0.3], [0.2]], device=DEVICE).log())
    total = torch.zeros_like(head.weight)
    head.backward(hidden, ids(0), lambda s, _: s.kl.sum(), total, teacher)
    assert head.score(hidden, ids(0), teacher).kl.item() == pytest.approx(value, abs=1e-4)
    assert total[:, 0].tolist() == pytest.approx(gradient, abs=1e-4)
