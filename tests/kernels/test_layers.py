import pytest
import torch

from megarl.kernels import norm_triton
from megarl.kernels.layers_triton import Rotate, SwiGLU
from tests.support.layer_kernels import check_add_and_norm, check_norm, check_split

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_same_function(ours, exact, x):
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    got, expected = ours(x), exact(wide)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    expected.backward(upstream.double())
    torch.testing.assert_close(got, expected.float(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(x.grad, wide.grad.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (9, 24)])
def test_rope_is_a_complex_product(heads, size):
    torch.manual_seed(0)
    angles = torch.randn(5, size // 2, device=DEVICE)

    def exact(x):
        turned = torch.complex(*x[:, :, :size].chunk(2, -1)) * (1j * angles[:, None].double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    def ours(x):  # strided, as a slice of the QKV projection is
        return Rotate.apply(x[:, :, :size], angles.cos(), angles.sin())

    assert_same_function(ours, exact, torch.randn(5, heads, 3 * size, device=DEVICE))


@pytest.mark.parametrize("width", [1, 1031])
def test_swiglu(width):
    torch.manual_seed(0)

    def exact(x):
        return x[..., :width] * x[..., :width].sigmoid() * x[..., width:]

    assert_same_function(SwiGLU.apply, exact, 3 * torch.randn(3, 1, 2 * width, device=DEVICE))


@pytest.mark.parametrize("shape", [(70, 1, 96), (3, 2500)])
def test_the_norm_matches_float64(shape, monkeypatch):
    monkeypatch.setattr(norm_triton, "_BACKWARD_PROGRAMS", 2)  # so that each takes several turns
    check_norm("cpu", torch.float16, shape)
    check_add_and_norm("cpu", torch.float16, shape)


@pytest.mark.parametrize("heads", [(1, 1, 2), (3, 5, 24)])
def test_the_split_matches_float64(heads):
    check_split("cpu", torch.float16, *heads)
