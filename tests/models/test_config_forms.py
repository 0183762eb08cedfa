"""Each way to spell a config: Megatron's log-probs and the engines' view, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.data.tokenizer import Tokenizer
from megarl.models.spec import read_spec
from tests.support.models import make_samples, plain_model, plain_scores, write_model
from tests.support.training import largest_logprob_error

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"factor": 8.0, **ORIGINAL}
FORMS = {
    "llama2": {"num_key_value_heads": None, "rms_norm_eps": 1e-2},
    "smollm2": {"tie_word_embeddings": True, "rope_theta": 100000, "rope_scaling": None},
    "llama biased": {"attention_bias": True, "head_dim": 20},
    "mistral": {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
    "mistral idle window": {"model_type": "mistral"},
    "qwen2": {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "qwen2 tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3 default head": {"model_type": "qwen3"},
    "granite defaults": {"model_type": "granite"},  # its attention_multiplier is 1
    "window of one": {"model_type": "mistral", "sliding_window": 1},
    "plain new": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "linear old": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "linear new": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 99.0}},
    "llama3 old": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "llama3 new": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "yarn old": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", **YARN}},
    "yarn new": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **YARN},
    },
    "yarn tuned": {
        "rope_scaling": {"type": "yarn", "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
        | {"attention_factor": 1.5, **YARN}
    },
    "yarn mscale": {"rope_scaling": {"type": "yarn", "mscale": 2.0, "mscale_all_dim": 1.0, **YARN}},
}


@pytest.mark.parametrize("form", FORMS)
def test_logprobs_equal_transformers(world, tmp_path, form):
    folder = write_model(tmp_path, **FORMS[form])
    samples = make_samples([(70, [90, 1]), (1, [5])])  # beyond the original 32 positions
    assert largest_logprob_error(world, folder, samples) < 1e-4

    plain = plain_model(folder)
    twin = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**read_spec(folder, 1).engine_config())
    )
    twin.load_state_dict(plain.state_dict())
    torch.testing.assert_close(
        plain_scores(twin, samples[0], 1), plain_scores(plain, samples[0], 1)
    )


def test_real_smollm2(world, smollm2):
    tokenizer, (sample,) = Tokenizer(smollm2), make_samples([(1, [1])])
    text = tokenizer.encode("What is 17 + 25? Explain each step, and then check the result twice.")
    sample.prompt_ids, sample.response_ids = np.split(np.array(text, np.int32), [-24])
    assert largest_logprob_error(world, smollm2, [sample]) < 1e-4
