import pytest
import torch

from tests.support.layer_kernels import check_add_and_norm, check_attention, check_norm, check_split


@pytest.mark.parametrize("heads", [(12, 2, 128), (15, 5, 64), (1, 1, 128)])
def test_attention_matches_float64(heads):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    groups = [(237, [1, 2100, 600]), (0, [1]), (63, [1, 2, 65]), (64, [64, 1])]
    check_attention("cuda", torch.bfloat16, groups, *heads)


@pytest.mark.parametrize("shape", [(3000, 1, 1536), (700, 1, 7168), (999, 1, 12, 128), (1, 96)])
def test_the_norm_matches_float64(shape):
    check_norm("cuda", torch.bfloat16, shape)
    check_add_and_norm("cuda", torch.bfloat16, shape)


@pytest.mark.parametrize("heads", [(2, 6, 128), (32, 1, 96)])
def test_the_split_matches_float64(heads):
    check_split("cuda", torch.bfloat16, *heads)
