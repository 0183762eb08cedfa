"""The MLP on QuACK's products, alone against float64 and in an update against transformers."""

import importlib.util

import pytest
import torch
from torch.nn.functional import silu

from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import on_ranks
from tests.support.training import assert_same_update, megarl_update, plain_update, stack

SAMPLES = make_samples([(5, [1, 170, 80]), (1, [30, 2]), (70, [33, 3, 90, 121])])
ALGORITHM = {"kl": {"coef": 0.3}}
EPSILON = torch.finfo(torch.bfloat16).eps


@pytest.fixture(autouse=True)
def _needs_quack(_needs_a_gpu):
    if torch.cuda.get_device_capability()[0] != 9 or not importlib.util.find_spec("quack"):
        pytest.skip("needs Hopper and QuACK")


def assert_close(found, right):
    assert (found - right).norm() < EPSILON * right.norm()


# At the first widths, 3,001 tokens get the larger tiles for the inputs' gradient.
@pytest.mark.parametrize("tokens", [1, 7, 3001])
@pytest.mark.parametrize(("hidden", "width"), [(1536, 8960), (576, 1536), (48, 1040)])
def test_two_packs_match_float64(hidden, width, tokens):
    from megarl.kernels.mlp_quack import fused_mlp

    torch.manual_seed(tokens)
    shapes = [(2 * width, hidden), (hidden, width)]
    weights = [(torch.randn(s, device="cuda") / s[1] ** 0.5).bfloat16() for s in shapes]
    gate_and_up, down = exact_weights = [weight.double().requires_grad_() for weight in weights]
    for weight in weights:
        weight.requires_grad_()
        weight.main_grad = torch.zeros(weight.shape, device="cuda")
    for _ in range(2):
        inputs, grad = torch.randn(2, tokens, hidden, device="cuda").bfloat16()
        exact = inputs.double().requires_grad_()
        gate, up = (exact @ gate_and_up.T).chunk(2, -1)
        expected = (silu(gate) * up) @ down.T
        expected.backward(grad.double())
        output = fused_mlp(inputs.requires_grad_(), *weights)
        output.backward(grad)
        assert_close(output, expected)
        assert_close(inputs.grad, exact.grad)
        with torch.no_grad():
            assert torch.equal(fused_mlp(inputs, *weights), output)
    for weight, right in zip(weights, exact_weights, strict=True):
        assert_close(weight.main_grad, right.grad)


def is_fused(world, folder, backend):
    with stack(world, folder, "bfloat16", backend) as s:
        return s.load().has_fused_mlp


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_an_update_is_that_of_transformers(tmp_path, backend):
    wide = write_model(tmp_path / "wide", hidden_size=256, intermediate_size=1024, head_dim=64)
    folder = tmp_path / "rounded"
    plain_model(wide).bfloat16().save_pretrained(folder)
    shared = {"actor": folder, "older": folder, "samples": SAMPLES, "algorithm": ALGORITHM}
    options = {"dtype": "bfloat16", "backend": backend, "budget": 300}
    cases = {
        mode: (megarl_update, shared | options | {"recompute": mode})
        for mode in ("none", "selective", "full")
    }
    cases["fused"] = is_fused, {"folder": folder, "backend": backend}
    results = on_ranks(1, cases, tmp_path)
    assert results.pop("fused") == [True]
    expected = plain_update(**shared)
    for (ours,) in results.values():
        assert ours[0]["actor/kl_loss"] == 0
        assert_same_update(ours, expected, 0.06)
