"""The delta net's torch forms. tests/gpu has the same test of fla-core's kernels."""

import pytest
import torch

from megarl.errors import InputError
from megarl.kernels import delta_rule
from tests.support.delta_rule import delta_net_errors


def test_values_and_gradients_equal_the_definitions():
    errors = delta_net_errors("cpu", torch.float32, 8)
    assert all(error < 1e-5 for error in errors.values()), errors


def test_a_gpu_without_fla_is_refused(monkeypatch):
    monkeypatch.setattr(delta_rule.importlib.util, "find_spec", lambda name: None)
    delta_rule.check_kernels(torch.device("cpu"), torch.bfloat16, True)
    with pytest.raises(InputError, match="extra `fla`"):
        delta_rule.check_kernels(torch.device("cuda"), torch.bfloat16, True)
