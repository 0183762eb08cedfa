from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from megarl.config.load import load_config
from megarl.data.sample import Key
from megarl.engines.engine import Request
from megarl.models.spec import read_spec
from tests.support.engines import PLAIN, check_engine, draws, gap, generate, load, rest_of, started
from tests.support.models import plain_model, write_model
from tests.support.processes import on_ranks

QWEN_1M = {
    "model_type": "qwen2",
    "hidden_size": 128,
    "intermediate_size": 256,
    "dual_chunk_attention_config": {"chunk_size": 512, "local_size": 64},
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    | {"attention_factor": 1.1},
}


def check_ends_in_tails(engine, world, folder):
    """Turns end around a burst's last steps, and at once the next one takes their key."""
    model = plain_model(folder).bfloat16().float()
    load(engine, model, world.device, torch.bfloat16)
    (draw,) = draws(3)
    for tokens in (61, 62, 65, 66):
        runner = started(engine, [], 0, PLAIN)
        companion = Request(Key(1, 0), draw.prompt.ids, replace(PLAIN, max_tokens=200), 1)
        turn = Request(Key(0, 0), draw.prompt.ids, replace(PLAIN, max_tokens=tokens), 0)
        runner.add([turn, companion])
        while not (samples := runner.step()):
            pass
        runner.add([turn])
        samples += rest_of(runner)
        assert [len(s.response_ids) for s in samples] == [tokens, tokens, 200]
        assert max(gap(model, [sample]) for sample in samples) < 0.03

    # Drawn almost evenly, a stop id falls into a tail for one response in 16.
    sampling = replace(PLAIN, max_tokens=200, stop_ids=(5,), temperature=50.0)
    with patch.object(engine, "_end_in_tail", wraps=engine._end_in_tail) as end_in_tail:
        samples = generate(engine, world, [draw], 150, sampling)
    assert "stop" in {call.args[1] for call in end_in_tail.call_args_list}
    for s in samples:
        assert 5 not in s.response_ids[:-1]
        assert s.finish == ("stop" if s.response_ids[-1] == 5 else "length")
        assert s.finish == "stop" or len(s.response_ids) == 200
    assert engine.idle()


def contract(world, folders, more):
    from megarl.engines.vllm_engine import VllmEngine

    settings = "model.dtype=bfloat16 memory.engine_sleep=true rollout.max_response_tokens=240"
    # So small that prompts come in chunks, and requests wait and are pre-empted.
    settings += " memory.kv_cache_gib=0.0005 rollout.vllm.max_num_batched_tokens=64"
    config = load_config("tiny", [*settings.split(), "rollout.vllm.max_num_seqs=12", *more])
    engine = VllmEngine(config, read_spec(folders[0], 256), world)
    assert engine.tokens_per_step > 1
    check_ends_in_tails(engine, world, folders[0])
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
