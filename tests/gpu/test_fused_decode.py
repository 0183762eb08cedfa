import pytest
import torch

from tests.gpu.test_vllm import QWEN_1M, contract
from tests.support.decode import check_products
from tests.support.models import write_model
from tests.support.processes import on_ranks

# Hidden and MLP sizes, heads, KV heads, a head's size, and whether heads have norms.
SHAPES = {
    "Qwen2.5-1.5B": (1536, 8960, 12, 2, 128, False),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128, False),
    "Qwen3-4B": (2560, 9728, 32, 8, 128, True),
    "SmolLM2-360M": (960, 2560, 15, 5, 64, False),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [7, 13, 32])
def test_the_kernels_round_where_their_twins_do(shape, rows):
    check_products("cuda", torch.bfloat16, rows, *SHAPES[shape])


def fused_contract(world, folders):
    from megarl.engines import fused_step

    captured = []
    gated = fused_step.gated

    def note_capture(stream, projection):
        if torch.cuda.is_current_stream_capturing():
            captured.append(len(stream.values))
        return gated(stream, projection)

    fused_step.gated = note_capture
    return contract(world, folders, ["rollout.fused_decode=true"]) and {1, 8} <= set(captured)


def test_the_engine_contract(tmp_path):
    pytest.importorskip("vllm")
    folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    assert on_ranks(1, {"vllm": (fused_contract, {"folders": folders})}, tmp_path)["vllm"] == [True]
