"""The arguments that vLLM starts with, for both of megarl's engines on it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megarl.cache import cached_folder
from megarl.checkpoint.as_model import newest_checkpoint
from megarl.checkpoint.folder import MODEL
from megarl.config.schema import Config
from megarl.engines.choice import FAST_VLLM
from megarl.engines.vllm_experts import expert_arguments
from megarl.engines.vllm_fp8 import fp8_arguments
from megarl.errors import InputError, did_you_mean
from megarl.memory import kv_cache
from megarl.memory.hardware import GIB
from megarl.memory.workload import ENGINE_SEQUENCES, ENGINE_TOKENS, KV_BLOCK
from megarl.models.families import family_named
from megarl.models.folder import find_model
from megarl.models.spec import ModelSpec

_PROCESSOR_FILES = (
    "*token*",
    "*processor_config.json",
    "chat_template*",
    "vocab.json",
    "merges.txt",
)
_FLASH_HEAD_LIMIT = 256  # and a head's size must be a multiple of 8


def engine_arguments(
    config: Config, spec: ModelSpec, own: dict[str, Any], known: Collection[str]
) -> dict[str, Any]:
    """vLLM's `EngineArgs` for a config that has no `auto` left in it.

    `own` are those that the engine fixes, and `known` names all that this vLLM has.
    """
    given = config.rollout.vllm
    fixed = _fixed_arguments(config, spec) | own
    for name in given:
        if name == "enable_expert_parallel" and spec.router:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Use rollout.expert_parallel.")
        if name in fixed:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Remove it.")
        if name not in known:
            raise InputError(f"rollout.vllm.{name} is unknown to vLLM.{did_you_mean(name, known)}")
    arguments = _default_arguments(config, spec) | given | fixed
    if config.rollout.tp > 1 or "compilation_config" in given:
        arguments["compilation_config"] = _compilation(config)
    for name in arguments:
        if name not in known:
            raise InputError(
                f"This vLLM has no argument {name}, which megarl needs. Install vllm=={FAST_VLLM}."
            )
    return arguments


def _default_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """The arguments that `rollout.vllm` may change."""
    defaults: dict[str, Any] = {
        "block_size": KV_BLOCK,  # half the default's hashing and bookkeeping between bursts
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "max_num_seqs": ENGINE_SEQUENCES,
        "max_num_batched_tokens": ENGINE_TOKENS,
    }
    if spec.delta_layers:
        defaults |= _delta_net_defaults(config, spec)
    if spec.tower:
        defaults["mm_encoder_tp_mode"] = "data"  # its widths needn't divide by rollout.tp
    # vLLM refuses a setting that is given both by itself and in its section.
    if "enable_flashinfer_autotune" not in _section(config, "kernel_config"):
        defaults["enable_flashinfer_autotune"] = False  # a long pass, and a barrier over all ranks
    if "backend" not in _section(config, "attention_config") and _can_flash(config, spec):
        # vLLM's own choice on every card but the B200's kind. There it prefers FlashInfer, which
        # can't run bursts, needs nvcc and downloads kernels.
        defaults["attention_backend"] = "FLASH_ATTN"
    return defaults


def _delta_net_defaults(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """For a model in which each sequence has a state."""
    itemsize = 4 if config.model.dtype == "float32" else 2
    caches = kv_cache.as_vllm_groups(spec.caches(config.rollout.tp), KV_BLOCK)
    states = float(config.memory.kv_cache_gib) * GIB / (kv_cache.kept(caches, 0) * itemsize)
    return {
        # vLLM calls its cache of states experimental, and keeps one only every few hundred tokens.
        "enable_prefix_caching": False,
        "gdn_prefill_backend": "triton",  # FlashInfer's kernel needs nvcc
        "mamba_ssm_cache_dtype": "float32",  # as in the trainer. Rounding would add up
        # vLLM refuses to start with more sequences than blocks.
        "max_num_seqs": max(min(int(states), ENGINE_SEQUENCES), 1),
    }


def _can_flash(config: Config, spec: ModelSpec) -> bool:
    """Whether FlashAttention can run this model, on any card that has bfloat16."""
    return (
        family_named(spec.family).bursts
        and not spec.sinks  # only on Hopper, where vLLM chooses it unasked
        and config.model.dtype == "bfloat16"
        and config.rollout.vllm.get("kv_cache_dtype", "auto") == "auto"
        and spec.head_dim % 8 == 0
        and spec.head_dim <= _FLASH_HEAD_LIMIT
    )


def _compilation(config: Config) -> dict[str, Any]:
    """The user's `compilation_config`, without two things that go wrong."""
    compilation = dict(_section(config, "compilation_config"))
    if config.rollout.tp > 1:
        # Without NVSwitch's multicast, FlashInfer's fused all-reduce writes through a null pointer.
        given = compilation.get("pass_config") or {}
        compilation["pass_config"] = {"fuse_allreduce_rms": False} | given
    if str(compilation.get("cudagraph_mode")).upper() == "FULL":
        # Its graphs would read prompts too, and give wrong log-probs.
        compilation["cudagraph_mode"] = "FULL_DECODE_ONLY"
    return compilation


def _section(config: Config, name: str) -> dict[str, Any]:
    """One of the groups of settings in `rollout.vllm`."""
    section = config.rollout.vllm.get(name, {})
    if not isinstance(section, dict):
        raise InputError(f"rollout.vllm.{name} is {section}, but must map names to values.")
    return section


def _fixed_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """The arguments that `rollout.vllm` may not change."""
    fixed = {
        "model": str(_model_folder(config, spec)),
        "load_format": "dummy",  # the first sync brings the weights
        "skip_tokenizer_init": spec.tower is None,  # vLLM sizes its cache of images by a processor
        "generation_config": "vllm",
        "async_scheduling": False,  # no step may be under way when the weights change
        "speculative_config": None,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.rollout.tp,
        "dtype": config.model.dtype,
        "max_model_len": config.max_sequence_tokens,
        "enable_sleep_mode": config.memory.engine_sleep,
        "kv_cache_memory_bytes": int(float(config.memory.kv_cache_gib) * GIB),
        "gpu_memory_utilization": 0.01,  # with a fixed cache, only a check on free memory
        "seed": config.run.seed,
    }
    if any(spec.windows):
        fixed["disable_sliding_window"] = False
        # Without that manager all layers form one group, and the full ones get its window too.
        fixed["disable_hybrid_kv_cache_manager"] = None
    if family_named(spec.family).vllm_prefix:
        fixed["language_model_only"] = True
    if spec.tower:
        fixed |= {
            "limit_mm_per_prompt": {"video": 0},
            "mm_processor_kwargs": config.data.image_kwargs or None,
            "mm_processor_cache_gb": 0,  # megarl processes the images
            "skip_mm_profiling": True,  # the KV cache's size is fixed
        }
    if spec.router:
        fixed |= expert_arguments(config)
    if config.rollout.fp8:
        fixed |= fp8_arguments()
    return fixed


def _model_folder(config: Config, spec: ModelSpec) -> Path:
    """A folder that holds the model's config.json and any processor, and no weights."""
    # fp32 logits: in bf16, rounding alone would move a log-prob by up to 0.1.
    model_config = spec.vllm_config() | {"head_dtype": "float32"}
    text = json.dumps(model_config).encode()
    files = (_processor_files(config) if spec.tower else {}) | {"config.json": text}

    def write(draft: Path) -> None:
        for name, content in files.items():
            (draft / name).write_bytes(content)

    # vLLM keys its compiled graphs by the model's path, so the path must not change between runs.
    return cached_folder("vllm", b"".join(files.values()), write)


def _processor_files(config: Config) -> dict[str, bytes]:
    model = config.model
    checkpoint = newest_checkpoint(model.path)
    folder = checkpoint / MODEL if checkpoint else find_model(model.path, revision=model.revision)
    paths = {path for pattern in _PROCESSOR_FILES for path in folder.glob(pattern)}
    return {path.name: path.read_bytes() for path in sorted(paths) if path.is_file()}
