"""A small config for each model family. The tests of families, on CPU and GPU, run them all."""

from tests.support.models import write_model

FULL = "full_attention"
SLIDING = "sliding_attention"
WINDOW = 6

# What each config.json adds to tests.support.models.BASE. Give every field that the family reads
# a value other than its default.
FAMILIES = {
    "llama": {"model_type": "llama"},
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.05,
        "logits_scaling": 2.5,
        "attention_bias": True,
        "attention_dropout": 0.1,
        "tie_word_embeddings": True,
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "mistral-mixed": {
        "model_type": "mistral",
        "head_dim": 32,
        "sliding_window": WINDOW,
        "layer_types": [FULL, SLIDING, SLIDING],
    },
    "qwen2-mixed": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 2,
    },
    "qwen3-mixed": {
        "model_type": "qwen3",
        "head_dim": 32,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
}


def write_family(folder, name, seed=0, **changes):
    # transformers gives a padding token's embedding no gradient.
    shared = {"num_hidden_layers": 3, "pad_token_id": None}
    return write_model(folder, seed, **shared | FAMILIES[name] | changes)
