"""verl's keys that map to no setting: those that megarl refuses, and those that it ignores."""

from megarl.config.dialects.ledger import Unsupported
from megarl.config.dialects.verl_algorithm import ACTOR, ROLLOUT

WORKER = r"(actor_rollout_ref\.(actor|ref|rollout|model)|critic(\.model)?)\."
_OPTIM = r"(actor_rollout_ref\.actor|critic)\.optim\."
_PRECISIONS = ("bf16", "bfloat16", "fp32", "float32")
_STOCK_CONFIGS = (  # verl's own YAML files
    "config",
    "./config",
    "ppo_trainer",
    "ppo_trainer.yaml",
    "ppo_megatron_trainer",
    "ppo_megatron_trainer.yaml",
)

# Both tables are keyed by regular expressions for whole keys.
UNSUPPORTED = {
    r"--config-\w+|-c[npd]": Unsupported(
        "reader for YAML files: give their settings as keys", _STOCK_CONFIGS
    ),
    r"(reward\.)?reward_model\.enable": Unsupported("learned reward model", (False,)),
    r"(reward_model|reward)\.sandbox_fusion\.url": Unsupported("remote sandbox"),
    WORKER + r"(lora_rank|lora\.rank|lora_adapter_path)": Unsupported("LoRA", (0,)),
    WORKER + r"(\w+\.)?(model_)?dtype": Unsupported("such precision", _PRECISIONS),
    WORKER + "(custom_chat_template|external_lib)": Unsupported("such change to a model"),
    WORKER + r"override_config\.\w+_(dropout|pdrop)": Unsupported("dropout", (0,)),
    ACTOR + "use_token_level_loss": Unsupported("switch of aggregation but loss_agg_mode", (True,)),
    _OPTIM + "optimizer": Unsupported("optimizer but AdamW", ("AdamW", "adam")),
    _OPTIM + "total_training_steps": Unsupported("schedule of another length than the run", (-1,)),
    ROLLOUT + r"multi_turn\.enable": Unsupported("multi-turn rollout without tools", (False,)),
    ROLLOUT + "ignore_eos": Unsupported("generation past EOS", (False,)),
    ROLLOUT + "do_sample": Unsupported("greedy training rollout", (True,)),
    ROLLOUT + "quantization": Unsupported("quantised engine"),
    r"algorithm\.use_pf_ppo": Unsupported("reweighted resampling", (False,)),
    r"algorithm\.rollout_correction\."
    r"(rollout_rs|bypass_mode|rollout_is_batch_normalize)": Unsupported(
        "correction but truncated importance sampling",
        (False,),
    ),
    r"data\.(train|val)_max_samples": Unsupported("limit on rows", (-1,)),
    r"data\.(tokenizer|image_key|video_key|(custom_cls|sampler)\.\w+)": Unsupported("such loader"),
    r"trainer\.val_only": Unsupported("run that only validates: use `megarl eval`", (False,)),
}
IGNORED = {
    WORKER + r"\w*(micro_batch_size|max_token_len|dynamic_bsz)\w*": "megarl sizes its own passes, "
    "and divides by counts over the whole update",
    WORKER + r"(\w+\.)?(\w*offload\w*|enable_gradient_checkpointing)|.*\.recompute_\w+": "it only "
    "trades memory for time, which megarl decides itself",
    WORKER + r"(strategy|fsdp_config\..*)": "Megatron trains, and sharding changes no result",
    WORKER + r"(ulysses_sequence_parallel_size|megatron\.\w*parallel\w*)": "the reference and the "
    "critic have the actor's layout, which changes no result",
    WORKER + r"(use_(remove_padding|fused_kernels|liger|torch_compile|shm)|fused_kernel_options.*"
    r"|entropy_(checkpointing|from_logits_with_chunking)|calculate_entropy"
    r"|override_config\.attn_implementation"
    r"|megatron\.(use_(distributed_optimizer|mbridge|remove_padding)|vanilla_mbridge))": "megarl "
    "has its own kernels for the same maths",
    ROLLOUT + r"(name|mode|gpu_memory_utilization|max_num_\w+|max_model_len|enforce_eager"
    r"|free_cache_engine|enable_(chunked_prefill|prefix_caching)|load_format|layered_summon"
    r"|disable_log_stats|calculate_log_probs|\w+_parallel_size|cudagraph_\w+|agent\.num_workers"
    r"|update_weights_\w+|checkpoint_engine\..*)": "megarl sets up the engine itself, and samples "
    "from the same distribution",
    r"actor_rollout_ref\.hybrid_engine": "the GPU counts decide where the engines run",
    r"trainer\.balance_batch": "megarl always evens out the ranks' tokens",
    r"data\.(val_batch_size|validation_shuffle)": "validation covers every prompt either way",
    r"data\.(\w*workers|return_\w+|use_shm)|reward\.num_workers|reward_model\.launch_reward_fn_async"
    r"|.*\.trust_remote_code": "it concerns how verl loads and hands over data, not what it is",
    r"(reward\.)?reward_model\.(model\..*|\w*micro_batch\w*)": "no reward model is in use",
    WORKER + r"(lora_alpha|target_modules|exclude_modules|multi_turn\..*)": "its feature is off",
    r".*\bprofiler?(_steps|\..*)|global_profiler\..*": "profiling: see run.profile",
    r"trainer\.(log_val_generations|validation_data_dir)": "TensorBoard gets sample responses",
    r"trainer\.(default_hdfs_dir|del_local_ckpt_after_load)|.*\.checkpoint\.\w+": "it only "
    "concerns where and how verl stores checkpoints",
    r"(ray_init|ray_kwargs|hydra|transfer_queue)\..*|.*\.nccl_timeout"
    r"|trainer\.(device|ray_\w+|use_legacy_worker_impl)": "it only concerns how verl starts",
}
