"""The trainer's attention kernel, in Triton's interpreter, which has no bfloat16 products."""

import numpy as np
import pytest
import torch

from tests.support.layer_kernels import check_attention


def test_attention_at_the_edges_of_tiles():
    groups = [(63, [1, 2, 65]), (0, [1]), (64, [64, 1]), (62, [3, 66])]
    check_attention("cpu", torch.float16, groups, 4, 2, 16)


@pytest.mark.parametrize("seed", range(3))
def test_attention_in_random_packs(seed):
    random = np.random.default_rng(seed)
    groups = [(random.integers(150), random.integers(1, 150, 2)) for _ in range(2)]
    check_attention("cpu", torch.float16, groups, 2, 1, 16)
