import pytest
import torch

from megarl.config.load import load_config
from megarl.models.spec import read_spec
from tests.support.engines import check_engine
from tests.support.models import write_model
from tests.support.processes import on_ranks

QWEN_1M = {
    "model_type": "qwen2",
    "hidden_size": 128,
    "intermediate_size": 256,
    "dual_chunk_attention_config": {"chunk_size": 512, "local_size": 64},
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    | {"attention_factor": 1.1},
}


def contract(world, folders, more):
    from megarl.engines.vllm_engine import VllmEngine

    settings = "model.dtype=bfloat16 memory.engine_sleep=true rollout.max_response_tokens=240"
    # So small that prompts come in chunks, and requests wait and are pre-empted.
    settings += " memory.kv_cache_gib=0.0005 rollout.vllm.max_num_batched_tokens=64"
    config = load_config("tiny", [*settings.split(), "rollout.vllm.max_num_seqs=12", *more])
    engine = VllmEngine(config, read_spec(folders[0], 256), world)
    assert engine.tokens_per_step > 1
    return check_engine(engine, world, folders, torch.bfloat16, 0.03)


# By itself an H100 gets version 3. An A100 gets 2, and a B200 gets 4.
@pytest.mark.parametrize("flash_version", [None, 2, 4])
def test_the_engine_contract(flash_version, tmp_path):
    pytest.importorskip("vllm")
    if flash_version == 4:
        pytest.importorskip("quack")
    more = [f"rollout.vllm.attention_config={{flash_attn_version: {flash_version}}}"]
    folders = [write_model(tmp_path / str(seed), seed, **QWEN_1M) for seed in (0, 1)]
    (folders[0] / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    more = ["rollout.fused_decode=false", *(more if flash_version else [])]
    case = contract, {"folders": folders, "more": more}
    assert on_ranks(1, {"vllm": case}, tmp_path)["vllm"] == [True]
