import pytest
import torch

from megarl.kernels import experts, experts_torch, experts_triton
from megarl.models.blocks.experts import Router
from megarl.models.router import Routing, TopKRouter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=[experts_torch, experts_triton], ids=["torch", "triton"])
def ops(request, monkeypatch):
    monkeypatch.setattr(experts, "_ops", lambda _: request.param)
    return request.param


def stack(*shape):
    weight = (torch.randn(shape, device=DEVICE) * shape[2] ** -0.5).requires_grad_()
    weight.main_grad = torch.ones_like(weight)  # as an earlier pack would leave it
    return weight


@pytest.mark.parametrize(("count", "width", "limit"), [(7, 264, None), (0, 8, None), (7, 8, 0.8)])
def test_experts_against_a_loop_in_float64(ops, count, width, limit):
    """Expert 1 gets no token, and 3 stands for those of other ranks."""
    torch.manual_seed(0)
    choices = torch.tensor([[0, 2], [2, 3], [3, 3], [2, 0], [3, 0], [0, 2], [2, 3]])[:count]
    tokens = torch.randn(count, 24, device=DEVICE, requires_grad=True)
    weights = torch.rand(count, 2, device=DEVICE, requires_grad=True)
    stacks = stack(3, 2 * width, 24), stack(3, 24, width)
    rows = int((choices < 3).sum())
    bias = torch.randn(3, 2 * width, device=DEVICE, requires_grad=True)
    bias.grad = torch.zeros_like(bias)
    clamp = experts.Clamp(bias, limit) if limit else None
    output = experts.apply_experts(tokens, choices.to(DEVICE), weights, *stacks, rows, clamp)
    upstream = torch.randn_like(output)
    output.backward(upstream)

    wide = [x.detach().double().requires_grad_() for x in (tokens, weights, bias, *stacks)]
    x, w, b, gate_and_up, down = wide
    expected = 0 * x
    for token, slot in (choices < 3).nonzero().tolist():
        expert = choices[token, slot]
        gate, up = (gate_and_up[expert] @ x[token] + (b[expert] if limit else 0)).chunk(2)
        inner = gate * gate.sigmoid() * up
        if limit:
            gate = gate.clamp(max=limit)
            inner = gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        expected[token] += w[token, slot] * down[expert] @ inner
    gradients = torch.autograd.grad(expected, wide, upstream.double(), materialize_grads=True)
    ours = [
        output,
        tokens.grad,
        weights.grad,
        bias.grad,
        *(weight.main_grad - 1 for weight in stacks),
    ]
    for found, exact in zip(ours, [expected, *gradients], strict=True):
        torch.testing.assert_close(found, exact.float(), atol=2e-5, rtol=1e-5)


def test_rows_wider_than_a_block(ops):
    x = torch.randn(3, 2056, device=DEVICE)
    index = torch.tensor([[2, -1, 0], [-1, -1, -1]], device=DEVICE)
    assert ops.sum_rows(x, index).equal(torch.stack([x[2] + x[0], 0 * x[0]]))


def test_a_replayed_expert_that_the_router_would_not_choose_has_a_weight_and_a_gradient():
    router = TopKRouter(Router(4, 2, normalized=True), 1, torch.float32, DEVICE)
    router.weight.data = torch.tensor([[2.0], [1.0], [0.0], [-1.0]], device=DEVICE)
    router.weight.main_grad = torch.zeros_like(router.weight)
    given = torch.tensor([[[0, 2]]], dtype=torch.uint8, device=DEVICE)
    routing = Routing([0], given, is_given=torch.tensor([[True]], device=DEVICE))
    chosen, weights = router(torch.ones(1, 1, device=DEVICE), routing, 0)
    assert chosen.tolist() == [[0, 2]]
    assert weights[0].tolist() == pytest.approx([0.8808, 0.1192], abs=1e-4)
    weights[0, 1].backward()
    slope = 0.8808 * 0.1192
    assert router.weight.main_grad[:, 0].tolist() == pytest.approx([-slope, 0, slope, 0], abs=1e-4)
