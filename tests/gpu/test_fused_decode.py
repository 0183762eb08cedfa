import pytest
import torch

from tests.gpu.test_vllm import QWEN_1M, contract
from tests.support.decode import (
    check_advance,
    check_attention,
    check_heads,
    check_products,
    check_row_kernels,
)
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
@pytest.mark.parametrize("rows", [7, 56, 200])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_products_match_float64(shape, rows, fp8):
    check_products("cuda", torch.bfloat16, rows, *SHAPES[shape][:2], fp8)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_split_of_heads_rounds_where_its_twin_does(shape):
    check_heads("cuda", torch.bfloat16, 13, *SHAPES[shape][2:])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fp8", [False, True])
def test_the_kernels_between_products_round_where_their_twins_do(shape, fp8):
    check_row_kernels("cuda", torch.bfloat16, 40, *SHAPES[shape][:2], fp8)


@pytest.mark.parametrize("heads", [(12, 2, 128), (15, 5, 64), (8, 1, 256), (4, 4, 16)])
@pytest.mark.parametrize("lengths", [[9000], [1, 0, 4400, 64, 129], range(0, 1500, 5)])
def test_attention_matches_float64(heads, lengths):
    check_attention("cuda", torch.bfloat16, list(lengths), *heads)


def test_rows_move_on_until_their_stop_token():
    check_advance("cuda")


def fused_contract(world, folders, few_rows):
    from megarl.engines import fused_step

    captured = []
    attend = fused_step.attend

    def note_capture(queries, *others):
        if torch.cuda.is_current_stream_capturing():
            captured.append(len(queries))
        return attend(queries, *others)

    fused_step.attend = note_capture
    fused_step.FEW_ROWS = few_rows
    return contract(world, folders, ["rollout.fused_decode=true"]) and {1, 8} <= set(captured)


@pytest.mark.parametrize("few_rows", [64, 0], ids=["our_products", "cublas"])
def test_the_engine_contract(few_rows, tmp_path):
    pytest.importorskip("vllm")
    folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    cases = {"vllm": (fused_contract, {"folders": folders, "few_rows": few_rows})}
    assert on_ranks(1, cases, tmp_path)["vllm"] == [True]


def test_no_graph_of_a_whole_step_reads_prompts(tmp_path):
    pytest.importorskip("vllm")
    folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    more = ["rollout.vllm.compilation_config={cudagraph_mode: FULL}"]
    cases = {"vllm": (contract, {"folders": folders, "more": more})}
    assert on_ranks(1, cases, tmp_path)["vllm"] == [True]


def test_such_graphs_are_refused_where_vllm_chooses_them(tmp_path):
    pytest.importorskip("vllm")
    folders = [write_model(tmp_path / "model", **QWEN_1M)]
    more = ["rollout.vllm.compilation_config={splitting_ops: []}"]
    with pytest.raises(AssertionError, match="set cudagraph_mode to FULL_DECODE_ONLY"):
        on_ranks(1, {"vllm": (contract, {"folders": folders, "more": more})}, tmp_path)
