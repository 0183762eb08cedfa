from dataclasses import replace

from megarl.cluster.layout import Layout
from megarl.config.load import load_config
from megarl.memory.auto import GIB, resolve_memory
from tests.support.models import QWEN_1_5B


def resolve(gib, *overrides, layout=None, spec=QWEN_1_5B):
    config = load_config("tiny", ["model.dtype=bfloat16", "algorithm.kl.coef=0.1", *overrides])
    return resolve_memory(config, spec, layout or Layout(), gib * GIB)


def test_a_small_job_neither_recomputes_nor_sleeps():
    chosen = resolve(80, spec=replace(QWEN_1_5B, layers=4))
    assert (chosen["recompute"], chosen["engine_sleep"]) == ("none", False)
    # 128 samples of 20 tokens and four spare blocks, at 4 layers x 2 heads x 128 x 2 x 2 bytes
    assert chosen["kv_cache_gib"] == 0.08


def test_long_responses_recompute_unless_context_parallelism_shares_them():
    long = "rollout.max_response_tokens=32000"
    alone = resolve(80, long)
    assert (alone["recompute"], alone["engine_sleep"]) == ("full", True)
    assert resolve(80, long, layout=Layout(4, cp=4))["recompute"] == "none"


def test_what_the_user_set_is_left_alone():
    chosen = resolve(80, "memory.recompute=full", "memory.tokens_per_microbatch=77")
    assert chosen.keys() == {"engine_sleep", "kv_cache_gib"}
