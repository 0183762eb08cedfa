"""The rounding of a merged matrix. Without a GPU, the kernel runs under Triton's interpreter."""

import pytest
import torch

from megarl.kernels.merge import HASH, add_change


def matrices(*shape):
    random = torch.Generator().manual_seed(0)
    base, change = torch.randn(2, *shape, generator=random)
    return (0.02 * base).bfloat16(), change.bfloat16()


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**-17, 2.0**-7])
def test_a_change_survives_on_average_however_small(scale):
    base, change = matrices(1000, 1000)
    merged = add_change(base, change.clone(), scale).double()
    exact = scale * change.double()
    kept = ((merged - base) * exact).sum() / exact.square().sum()
    assert kept == pytest.approx(1, abs=0.05)
    step = 2.0**-7 * (base + exact).abs()
    assert ((merged - base - exact).abs() <= step).all()


def test_without_a_change_the_base_stays():
    base, change = matrices(100, 100)
    base[0, :2] = torch.tensor([0, torch.inf])
    assert add_change(base, torch.zeros_like(change), 1.0).equal(base)


def test_no_carry_turns_a_nan_into_a_number():
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    for bits in (0x7FFF, -1, 0x7FC0, 0x7F81):
        nan = torch.full_like(every, bits, dtype=torch.int16).view(torch.bfloat16)
        assert add_change(every, nan.clone(), 1.0).isnan().all()
        assert add_change(nan, every.clone(), 1.0).isnan().all()


def test_the_kernel_gives_the_same_bits():
    merge_triton = pytest.importorskip("megarl.kernels.merge_triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base, change = matrices(3, 50, 31)
    expected = add_change(base, change.clone(), 2.0**-14)
    merged = merge_triton.add_change(base.to(device), change.to(device), 2.0**-14, HASH)
    assert merged.cpu().equal(expected)
    assert not expected.equal(base)


@pytest.mark.parametrize(("shape", "rank"), [((70, 200), 3), ((3, 50, 31), 40)])
def test_the_kernel_that_also_multiplies_gives_the_same_bits(shape, rank):
    merge_triton = pytest.importorskip("megarl.kernels.merge_triton")
    base, _ = matrices(*shape)
    # Small integers add up exactly in any order. The interpreter can't multiply bfloat16.
    b = torch.randint(-2, 3, (*shape[:-1], rank)).half()
    a = torch.randint(-2, 3, (*shape[:-2], rank, shape[-1])).half()
    expected = add_change(base, (b @ a).bfloat16(), 2.0**-14)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    merged = merge_triton.add_low_rank(*(x.to(device) for x in (base, b, a)), 2.0**-14, HASH)
    assert merged.cpu().equal(expected)
    assert not expected.equal(base)
