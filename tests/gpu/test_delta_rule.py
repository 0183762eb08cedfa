"""fla-core's kernels, as megarl calls them."""

import pytest
import torch

from tests.support.delta_rule import delta_net_errors


def test_bf16_against_float64():
    pytest.importorskip("fla")
    errors = delta_net_errors("cuda", torch.bfloat16, 128)
    assert all(error < 0.02 for error in errors.values()), errors
