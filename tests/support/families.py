"""A small config for each model family. The tests of families, on CPU and GPU, run them all."""

from tests.support.models import BASE, write_model

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
WINDOW = 6
HYBRID = {
    "rms_norm_eps": 1e-3,  # a head whose output is nearly 0 would magnify float32's rounding
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_conv_kernel_dim": 5,
}
# For a GPU, whose kernels are tuned for the releases' sizes.
REAL_DELTA_HEADS = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "head_dim": 256,
}
HYBRID_MOE = HYBRID | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 40,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 8.0,
}
LATENT = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-2,  # which the latents' norms don't take
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}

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
    "qwen3_5_text": {
        **HYBRID,
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR, FULL, LINEAR],
        "tie_word_embeddings": True,
    },
    "gemma3_text": {"model_type": "gemma3_text", **GEMMA},
    "gemma3": {
        "model_type": "gemma3",
        "text_config": BASE | GEMMA | {"model_type": "gemma3_text", "pad_token_id": None},
        "vision_config": {
            "model_type": "siglip_vision_model",
            **dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 8),
            **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1),
            "patch_size": 4,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
    },
    "olmo2": {"model_type": "olmo2", "rope_theta": 300.0},
    "olmo3": {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "rope_theta": 500_000.0,
        "rope_scaling": YARN | {"attention_factor": 1.3},
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 64,
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
            "long_factor": [9.0] * 6,
        },
    },
    "seed_oss": {"model_type": "seed_oss", "head_dim": 32, "attention_dropout": 0.1},
}

# The same for the families with experts.
MIXTURES = {
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "mlp_only_layers": [1],
    },
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 40,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
    },
    "mixtral": {
        "model_type": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "intermediate_size": 32,
        "sliding_window": WINDOW,
    },
    "olmoe": {
        "model_type": "olmoe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 16,
    },
    "granitemoe": {
        **FAMILIES["granite"],
        "model_type": "granitemoe",
        "attention_bias": False,
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "intermediate_size": 32,
    },
    "qwen3_next": {
        **HYBRID_MOE,
        "model_type": "qwen3_next",
        "norm_topk_prob": False,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "qwen3_5_moe_text": {**HYBRID_MOE, "model_type": "qwen3_5_moe_text"},
    "glm4_moe": {
        "model_type": "glm4_moe",
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 2,
    },
    "deepseek_v3": {
        **LATENT,
        "q_lora_rank": 24,
        "n_group": 4,
        "topk_group": 2,
        "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.4},
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "head_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "sliding_window": WINDOW,
        "rope_scaling": YARN | {"truncate": False},
    },
    "moonlight": {**LATENT, "q_lora_rank": None, "n_group": 1, "topk_group": 1},
}

# The model types whose language model is that of the family above with `_text` after its name.
# tests/models/test_hybrids.py runs them.
RELEASED = ("qwen3_5", "qwen3_5_moe")


def has_delta_nets(name):
    return "linear_key_head_dim" in (FAMILIES | MIXTURES)[name]


def slack(name):
    """A random delta net magnifies bfloat16's rounding, on a CPU too."""
    return 3 if has_delta_nets(name) else 1


def gpu_sizes(name):
    """What a family's config needs changed to run on a GPU, with heads of 64 channels."""
    real_latent = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    real_latent["v_head_dim"] = 128
    longrope = {"type": "longrope", "short_factor": [1.5] * 24, "long_factor": [9.0] * 24}
    sizes = {
        "gemma3_text": {"query_pre_attn_scalar": 512},  # a sharp softmax would magnify rounding
        "olmo3": {"rope_scaling": YARN | {"original_max_position_embeddings": 256}},
        "phi3": {"rope_scaling": longrope, "original_max_position_embeddings": 512},
        "deepseek_v3": real_latent,
        "moonlight": real_latent,
    }
    return REAL_DELTA_HEADS if has_delta_nets(name) else sizes.get(name, {})


def write_family(folder, name, seed=0, **changes):
    # transformers gives a padding token's embedding no gradient.
    shared = {"num_hidden_layers": 3, "pad_token_id": None}
    return write_model(folder, seed, **shared | (FAMILIES | MIXTURES)[name] | changes)
