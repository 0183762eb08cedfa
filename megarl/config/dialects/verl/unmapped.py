"""verl's keys that map to no setting: those that megarl refuses, and those that it ignores.

The tables hold regular expressions for whole keys. A key in none of them is refused.
"""

from megarl.config.dialects.ledger import Ledger, Unsupported
from megarl.config.dialects.verl.names import ACTOR, ROLLOUT

# What comes before the keys of one model. The SFT trainer's have only `model.`, or nothing.
_WORKER = r"((actor_rollout_ref\.(actor|ref|rollout|model)|critic(\.model)?|model)\.)?"
_BACK_END = _WORKER + r"(fsdp(_config)?|megatron|veomni|torchtitan|mindspeed|engine)\."
_MEGATRON = _BACK_END + r"override_transformer_config\."
_OPTIM = _WORKER + r"optim\."
_ENGINE_ARGUMENT = ROLLOUT + r"engine_kwargs\.(vllm|sglang|trtllm)\."
_PRECISIONS = ("bf16", "bfloat16", "fp32", "float32", "fp64", "auto")
_STOCK_FOLDERS = ("config", "./config")
_STOCK_CONFIGS = tuple(  # verl's own YAML files
    f"{trainer}ppo_{back_end}trainer{suffix}"
    for trainer in ("", "one_step_off_", "fully_async_")
    for back_end in ("", "megatron_")
    for suffix in ("", ".yaml")
)
_OFF = (False,)

_UNSUPPORTED = {
    r"--config-\w+|-c[npd]": Unsupported(
        "reader for YAML files: give their settings as keys", _STOCK_FOLDERS + _STOCK_CONFIGS
    ),
    r"((reward_model|reward)\.)?sandbox_fusion\.url": Unsupported("remote sandbox"),
    r".*dtype": Unsupported("such precision", _PRECISIONS),
    r".*\.qat\.enable": Unsupported("quantisation-aware training", _OFF),
    r".*\.qat_implementation": Unsupported("quantisation-aware training", ("none",)),
    _WORKER + r"mtp\.enable_train": Unsupported("training of next-token (MTP) layers", _OFF),
    _WORKER + "(custom_chat_template|external_lib)": Unsupported("such change to a model"),
    _WORKER + r"override_config\.max_position_embeddings": Unsupported(
        "override for it: change it in the model's config.json"
    ),
    r".*_(dropout|pdrop)": Unsupported("dropout", (0,)),
    _MEGATRON + "fp8": Unsupported("FP8 for this model alone"),
    _MEGATRON + "normalization": Unsupported("such change to a model", ("RMSNorm",)),
    _MEGATRON + "swiglu": Unsupported("such change to a model", (True,)),
    _MEGATRON + "mtp_num_layers": Unsupported("training of next-token (MTP) layers", (0,)),
    _MEGATRON + "moe_(expert_capacity_factor|token_dropping)": Unsupported("token dropping", _OFF),
    _MEGATRON + "moe_router_force_load_balancing": Unsupported("random routing", _OFF),
    _MEGATRON + "moe_router_bias_update_rate": Unsupported("update of a router's bias", (0,)),
    _BACK_END + r"(load_checkpoint_path|router_replay\.\w+_file)": Unsupported("reader for it"),
    ACTOR + "use_token_level_loss": Unsupported("switch of aggregation but loss_agg_mode", (True,)),
    _OPTIM + "(optimizer|name)": Unsupported("optimizer but AdamW", ("AdamW", "adamw", "adam")),
    _OPTIM + "override_optimizer_config": Unsupported("such change to AdamW"),
    _OPTIM + "total_training_steps": Unsupported("schedule of another length than the run", (-1,)),
    r"engine\.enable_fp8": Unsupported("such FP8 recipe: set model.fp8", _OFF),
    r"engine\.backend_config\.fake_\w+": Unsupported("random routing", _OFF),
    r"engine\.\w+_config\.\w+_precision": Unsupported("such precision", _PRECISIONS),
    _OPTIM + "(lr_warmup_init|lr_start|init_lr_ratio)": Unsupported("warm-up but from 0", (0,)),
    _OPTIM + "lr_decay_ratio": Unsupported("schedule of another length than the run", (1,)),
    _OPTIM + "num_cycles": Unsupported("cosine but half a cycle", (0.5,)),
    _OPTIM + "zero_indexed_step": Unsupported("schedule that counts from 1", (True,)),
    _OPTIM + "(weight_decay|wd)_incr_style": Unsupported(
        "schedule for weight decay", ("constant",)
    ),
    ROLLOUT + r"multi_turn\.enable": Unsupported("multi-turn rollout without tools", _OFF),
    ROLLOUT + r"agent\.default_agent_loop": Unsupported(
        "loop of verl's: write a rollout.agent", ("single_turn_agent",)
    ),
    ROLLOUT
    + r"agent\.(agent_loop_(config_path|manager_class)|custom_async_server\.\w+)": Unsupported(
        "loop of verl's: write a rollout.agent"
    ),
    ROLLOUT + "repetition_penalty": Unsupported("repetition penalty", (1,)),
    ROLLOUT + "ignore_eos": Unsupported("generation past EOS", _OFF),
    ROLLOUT + "do_sample": Unsupported("greedy training rollout", (True,)),
    ROLLOUT + "over_sample_rate": Unsupported("dropping of the slowest responses", (0,)),
    ROLLOUT + "logprobs_mode": Unsupported("log-probs before temperature", ("processed_logprobs",)),
    ROLLOUT + r"quantization(_config_file)?": Unsupported("such quantised engine"),
    r"algorithm\.use_pf_ppo": Unsupported("reweighted resampling", _OFF),
    r"data\.(train|val)_max_samples": Unsupported("limit on rows", (-1,)),
    r"data\.(video|audio)_key": Unsupported("video or audio", ("videos", "audios")),
    r"(data\.(custom_cls|sampler|datagen)|.*\.custom_sampler)\.\w+": Unsupported(
        "loader for verl's dataset or sampler classes"
    ),
    r"data\.(tool_config|function_tool)_path": Unsupported("tools that only the prompts know of"),
    r"reward\.reward_manager\.(source|module\.path)|reward_model\.reward_loop_\w+": Unsupported(
        "loader for verl's reward managers", ("register",)
    ),
    r"trainer\.v1\.sampler\.sync_refill_failed_groups": Unsupported("refill of groups", _OFF),
    r"trainer\.checkpoint_callback_class": Unsupported("loader for it: use run.callbacks"),
    r"skip\.\w+\.enable|.*\.skip_rollout": Unsupported("such cache: use rollout.replay", _OFF),
    r"trainer\.val_only": Unsupported("run that only validates: use `megarl eval`", _OFF),
}
# Words in the names of an engine's own arguments that only tune it.
_TUNING = (
    "backend|compil|graph|cache_gb|processor_cache|chunk|schedul|max_num|max_running|max_prefill"
    "|max_total|mem_fraction|swap_space|block_size|page_size|parallel|deepep|all_reduce"
    "|dp_attention|dp_lm_head|log_|timeout|radix|prefix_cach|speculative|eplb|cascade|memory_saver"
    "|overlap|eager|tp_mode|limit_mm|mamba_cache_mode|batch_wait|dbo|numa|autotune|_parser"
    "|additional_config|max_model_len|gpu_memory|kv_cache_memory|mm_profiling|load_format|sleep"
    "|performance_mode|enable_return_routed|language_model_only|prefill_token|partial_prefill"
    "|stream_interval|optimization_level|ubatch|expert_placement|safetensors_|weight_filter"
    "|interleave_size|hybrid_kv|max_logprobs|num_gpu_blocks|lora_rank|max_loras|sharded_loras"
    "|metrics|tracing|nsight|tqdm|served_model_name|download_dir|(attention|kernel)_config"
)
# Each reason, with the keys that it covers. The first that matches counts.
_IGNORED = {
    "megarl sizes its own passes, and divides by counts over the whole update": (
        rf"({_WORKER}|{_BACK_END})\w*(micro_batch_size|max_token_len|dynamic_bsz)\w*",
        _MEGATRON + "(calculate_per_token_loss|variable_seq_lengths)",
        r".*\.(pad_to_length\w*|pad_bshd\w+|max_seqlen_per\w+|max_seq_len)",
    ),
    "it only trades memory for time, which megarl decides itself": (
        r".*(offload\w*|\.recompute_\w+|overlap_cpu_optimizer_d2h_h2d)",
        r".*\.(enable_gradient_checkpointing|activation_checkpoint(ing)?|tiled_mlp\.\w+)",
        _MEGATRON + r"(moe_layer_recompute|distribute_saved_activations|memory_efficient_\w+)",
        _MEGATRON + r"(\w+_activation_checkpoints|ep_overlap_\w+|init_model_with_meta_device)",
        _OPTIM + r"override_optimizer_config\.(pin_cpu_\w+|overlap_\w+|store_param_remainders)",
    ),
    "Megatron trains, and sharding changes no result": (
        r"engine|optim|\w+@[\w.]+",
        _WORKER + r"(strategy|model_engine|fsdp_config\..*)",
        _BACK_END + r"(strategy|\w*fsdp\w*|enable_full_shard|basic_modules|reshard_after_forward)",
        _BACK_END + r"(wrap_policy|turbo_config|impl_cfg|override_ddp_config)\..*",
        _BACK_END + r"(forward_(prefetch|only)|use_(orig_params|no_sync\w+|distributed\w+))",
        _BACK_END + "(init_device|spmd_backend|mixed_precision|enable_reentrant)",
        r"engine\.(distributed_strategy|dp_replicate_size|enable_compile|(backend|moe)_config\..*)",
    ),
    "all models have the actor's layout, which changes no result": (
        _WORKER + "ulysses_sequence_parallel_size",
        _BACK_END + r"(\w*parallel\w*|[tpce]p|vpp|etp)",
        _MEGATRON + r"(\w*(parallel|pipeline)\w*|cp_comm_type|(tp_comm|overlap|batch_p2p)_\w+)",
    ),
    "megarl has its own kernels for the same maths": (
        _WORKER + "use_(remove_padding|fused_kernels|liger|torch_compile|shm|prefix_grouper)",
        _WORKER + r"(fused_kernel_options.*|override_config\._?attn_implementation)",
        r".*\.entropy_(checkpointing|from_logits\w+)",
        _BACK_END + "(use_(mbridge|remove_padding|torch_compile|fused_kernels)|vanilla_mbridge)",
        _BACK_END + r"(\w+_implementation|attn_type|attention_backend\w*|force_use_huggingface)",
        _MEGATRON
        + r"\w*(fusion|fused|flash_attn|grouped_gemm|deepep|dispatcher|triton|backend)\w*",
        _MEGATRON
        + r"(moe_shared_expert_overlap|persist_layer_norm|deallocate\w+|\w+_in_fp32|bf16)",
        _MEGATRON + r"use_(distributed_optimizer|naive_l2norm|cpu_initialization|te_\w+)",
        _MEGATRON + r"(\w*cuda_graph\w*|\w+_num_sms|\w*wgrad_(compute|deferral_limit))",
        _MEGATRON + "(transformer_impl|deterministic_mode|batch_invariant_mode)",
        _MEGATRON + r"(moe_router_padding_\w+|moe_apply_probs_on_input|moe_enable_routing_replay)",
        _MEGATRON + r"(microbatch_group_size\w+|use_ring_exchange_p2p|\w+_transpose_cache)",
    ),
    "megarl has one AdamW, with float32 state": (
        _OPTIM + r"(optimizer_impl|muon_\w+|lr_wsd_\w+|master_weights|store_param_remainders)",
        _OPTIM
        + r"(override_optimizer_config\.)?use_(precision_aware|layer_wise|checkpoint_opt)\w+",
    ),
    "megarl sets up the engine itself, and samples from the same distribution": (
        ROLLOUT + r"(name|mode|\w*gpu_memory_utilization|max_num_\w+|max_model_len|limit_images)",
        ROLLOUT
        + r"(enforce_eager|cudagraph_\w+|enable_(chunked_prefill|prefix_caching|sleep_mode))",
        ROLLOUT
        + r"(free_cache_engine|load_format|layered_summon|update_weights_\w+|multi_stage\w+)",
        ROLLOUT + r"(\w+_parallel_size|agent\.num_workers|scheduling_policy|router_config_path)",
        ROLLOUT + "(disable_log_stats|calculate_log_probs|skip_tokenizer_init|sglang_engine_mode)",
        ROLLOUT + r"(checkpoint_engine|disaggregation|server)\..*",
        _ENGINE_ARGUMENT + rf"\w*({_TUNING}).*",
        _WORKER + r"mtp\.\w+",
    ),
    "the GPU counts decide where the engines run": (r"actor_rollout_ref\.hybrid_engine",),
    "megarl always evens out the ranks' tokens": (r"trainer\.balance_batch",),
    "run.seed seeds every draw": (r".*\.((data_loader_)?seed|full_determinism)",),
    "validation covers every prompt either way": (r"data\.(val_batch_size|validation_shuffle)",),
    "the model's own processor sizes the images": (r"data\.image_patch_size",),
    "the actor's setting counts": (
        r"actor_rollout_ref\.ref\.optim\..*",
        r"(actor_rollout_ref\.ref|critic)\.(\w+\.)?router_replay\.mode",
    ),
    "it concerns how verl loads and hands over data, not what it is": (
        r"data\.(\w*workers|return_\w+|use_shm)",
        r"reward(_model)?\.(num_workers|launch_reward_fn_async)",
        r".*\.(trust_remote_code|rollout_n)",
    ),
    "its feature is off": (
        _WORKER + r"(lora[._].*|(target|exclude)_modules|multi_turn\..*)",
        r"(.*\.qat|skip|algorithm\.pf_ppo|.*sandbox_fusion)\..*",
        r"reward\.reward_manager\.module\.name",
    ),
    "profiling: see run.profile": (r"(.*\.)?(\w*profiler?|profile_\w+)(\..*)?",),
    "it only logs": (
        _WORKER
        + r"(calculate_(entropy|sum_pi_squared)|(trace|prometheus)\..*|moe_\w+_metrics_\w+)",
        r".*\.(moe_per_layer_logging|log_max_attention_logit|log_num_zeros_in_grad)",
    ),
    "TensorBoard gets sample responses": (r"trainer\.(log_val_generations|validation_data_dir)",),
    "megarl reads the model's Hugging Face folder, of which this is taken to be a conversion": (
        _BACK_END + r"(use_dist_checkpointing|dist_checkpointing_\w+)",
    ),
    "it only concerns where and how verl stores checkpoints": (
        r"trainer\.(default_hdfs_dir|del_local_ckpt_after_load|esi_redundant_time)",
        r"(.*\.)?checkpoint\..*",
        _BACK_END + r"(ckpt_manager|\w+_reshardable\w*)",
    ),
    "it only concerns how verl starts": (
        r"(ray_init|ray_kwargs|hydra|transfer_queue)\..*|.*\.nccl_timeout",
        r"trainer\.(device|ray_\w+|use_legacy_worker_impl|use_v1)",
    ),
}


def judge_the_rest(keys: Ledger) -> None:
    """Gives a verdict to the keys that no setting has taken."""
    for key in keys.undecided():
        if keys.given[key] == "{}":
            keys.ignore(key, "it is empty")
    keys.refuse_unsupported(_UNSUPPORTED)
    for reason, patterns in _IGNORED.items():
        keys.ignore_all(dict.fromkeys(patterns, reason))
