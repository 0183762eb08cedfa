"""Which layers slide, what that costs, and what the engines are told."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.memory.workload import Workload
from megarl.models.spec import read_spec
from tests.support.families import FULL, SLIDING
from tests.support.models import BASE, make_spec

QWEN = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9}


def spec_of(folder, tokens=200, **fields):
    (folder / "config.json").write_text(json.dumps(BASE | {"num_hidden_layers": 3} | fields))
    return read_spec(folder, tokens)


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 9}, [9, 9, 9]),
        ({"model_type": "mistral"}, [4096] * 3),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 3),
        ({"model_type": "mistral", "layer_types": [FULL, SLIDING, FULL]}, [None, 4096, None]),
        (QWEN | {"max_window_layers": 0}, [9, 9, 9]),
        (QWEN | {"max_window_layers": 1}, [None, 9, 9]),
        (QWEN | {"max_window_layers": 0, "layer_types": [SLIDING, FULL, FULL]}, [9, None, None]),
        (QWEN | {"max_window_layers": 0, "use_sliding_window": False}, [None] * 3),
        (QWEN, [None] * 3),  # by default the first 28 layers are full
        (QWEN | {"model_type": "qwen3", "max_window_layers": 2}, [None, None, 9]),
        ({"model_type": "llama", "sliding_window": 9}, [None] * 3),
    ],
)
def test_which_layers_slide(tmp_path, fields, windows):
    spec = spec_of(tmp_path, **fields)
    assert spec.windows == windows
    assert json.dumps(asdict(spec)) == json.dumps(asdict(spec_of(tmp_path, 1, **fields)))

    config = AutoConfig.for_model(**spec.engine_config())
    kinds = getattr(config, "layer_types", None) or [SLIDING] * 3
    assert [config.sliding_window if kind == SLIDING else None for kind in kinds] == windows


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window=-1 must be a positive"),
        ({"model_type": "mistral", "sliding_window": "64"}, "sliding_window='64' must be"),
        (QWEN | {"layer_types": [SLIDING, FULL]}, "layer_types has 2 entries"),
        (QWEN | {"layer_types": ["chunked_attention"] * 3}, "chunked_attention is not implemented"),
    ],
)
def test_a_window_that_makes_no_sense_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        spec_of(tmp_path, **fields)


def test_a_window_that_no_sequence_passes_is_dropped():
    spec = make_spec(window=9, sliding_layers=(1,))
    assert spec.up_to(9) == make_spec()
    assert spec.up_to(10) == spec


@given(st.integers(1, 40), st.integers(1, 40))
def test_flops_count_the_scores_inside_the_window(tokens, window):
    causal = torch.ones(tokens, tokens).tril()
    skipped = int(causal.tril(-window).sum())
    diagonal = max(tokens - window, 0) / 2  # as in the causal triangle, it counts by half
    plain = make_spec()
    sliding = replace(plain, window=window, sliding_layers=(0, 2, 3))
    per_score = 2 * 2 * plain.heads * plain.head_dim
    assert plain.flops(tokens, 1) - sliding.flops(tokens, 1) == 3 * per_score * (skipped - diagonal)


def workload(window, sliding, engine="vllm"):
    settings = ["data.max_prompt_tokens=1000", "rollout.max_response_tokens=19000"]
    settings += [f"rollout.engine={engine}", "rollout.vllm.max_num_batched_tokens=2000"]
    spec = make_spec(layers=9, window=window, sliding_layers=tuple(range(sliding)))
    return Workload(load_config("tiny", settings), spec)


@pytest.mark.parametrize(
    ("window", "sliding", "engine", "decoding", "prefilling"),
    [
        (500, 9, "vllm", 9 * 632, 9 * 2632),
        (500, 6, "vllm", 6 * 632 + 3 * 20132, 6 * 2632 + 3 * 20132),
        (500, 4, "vllm", 5 * 632 + 5 * 20132, 5 * 2632 + 5 * 20132),  # padded to groups of 5
        (500, 7, "vllm", 8 * 632 + 2 * 20132, 8 * 2632 + 2 * 20132),  # and of 2
        (20000, 4, "vllm", 9 * 20132, 9 * 20132),
        (500, 4, "embedded", 9 * 20132, 9 * 20132),
    ],
)
def test_the_cache_by_hand(window, sliding, engine, decoding, prefilling):
    work = workload(window, sliding, engine)
    token = 2 * 2 * 8 * 2  # a key and a value for two heads of 8, in bfloat16
    assert work.kv_decoding(1) == token * decoding
    assert work.kv_sequence(1) == token * prefilling
    assert work.kv_read(1, 3000) == token * (sliding * min(window, 3000) + (9 - sliding) * 3000)
