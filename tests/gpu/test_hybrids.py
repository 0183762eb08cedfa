"""Delta nets in vLLM: their states across sleep, weight syncs, pauses and the prefix cache."""

import pytest
import torch

from megarl.config.load import load_config
from megarl.models.spec import read_spec
from tests.support.engines import check_engine
from tests.support.families import gpu_sizes, write_family
from tests.support.processes import on_ranks


def contract(world, folders, caches_prefixes):
    from megarl.engines.vllm_portable import PortableEngine

    settings = ["model.dtype=bfloat16", "memory.engine_sleep=true", "memory.kv_cache_gib=0.05"]
    settings += ["rollout.max_response_tokens=240", "algorithm.routing_replay=none"]
    settings += [f"rollout.vllm.enable_prefix_caching={caches_prefixes}"]
    engine = PortableEngine(load_config("tiny", settings), read_spec(folders[0], 256), world)
    # bfloat16 alone moves transformers' own log-probs by 0.04, or by 0.08 with experts.
    tolerance = 0.15 if read_spec(folders[0], 256).router else 0.05
    return check_engine(engine, world, folders, torch.bfloat16, tolerance)


@pytest.mark.parametrize(
    ("family", "caches_prefixes"),
    [("qwen3_5_text", "false"), ("qwen3_5_moe_text", "false"), ("qwen3_next", "true")],
)
def test_the_engine_contract(family, caches_prefixes, tmp_path):
    pytest.importorskip("vllm")
    sizes = gpu_sizes(family) | {"hidden_size": 256}
    folders = [write_family(tmp_path / str(seed), family, seed, **sizes) for seed in (0, 1)]
    case = contract, {"folders": folders, "caches_prefixes": caches_prefixes}
    assert on_ranks(1, {"vllm": case}, tmp_path)["vllm"] == [True]
