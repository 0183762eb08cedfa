"""vLLM inside the trainer's process. Consecutive ranks form its tensor-parallel replicas."""

import json
import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from megarl.cache import cached_folder
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Key
from megarl.errors import InputError, RunError, did_you_mean
from megarl.models.rope import yarn_amplitude
from megarl.models.spec import ModelSpec
from megarl.rollout.engine import Output, Request

# vLLM reads these as it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # seeded requests never use it
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.device_allocator import get_mem_allocator_instance
from vllm.sampling_params import RequestOutputKind

# These would warn of the trainer's own kernels, and of the tokenizer that we leave out on purpose.
for _name in ("vllm.utils.jit_monitor", "vllm.renderers.base"):
    logging.getLogger(_name).setLevel(logging.ERROR)

# The tensors that vLLM joins into one, in its order.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def model_config(spec: ModelSpec) -> dict[str, Any]:
    """vLLM's config.json. Fields that we accept as inactive, such as dual chunks, aren't in it."""
    if spec.family == "qwen2" and spec.head_dim * spec.heads != spec.hidden:
        raise InputError("vLLM ignores a qwen2 model's head_dim. Use rollout.engine=embedded.")
    # fp32 logits: in bf16, rounding alone would move a log-prob by up to 0.1.
    config = spec.engine_config()
    config["head_dtype"] = "float32"
    if spec.rope.kind == "yarn":  # vLLM ignores attention_factor, and has a multiplier instead
        usual = yarn_amplitude(spec.rope.scaling["factor"])
        config["rope_parameters"]["attn_factor"] = spec.rope.amplitude / usual
    return config


def engine_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """`config` has no `auto` left in it."""
    # vLLM keys its compiled graphs by the model's path, so the path must not change between runs.
    text = json.dumps(model_config(spec)).encode()
    folder = cached_folder("vllm", text, lambda draft: (draft / "config.json").write_bytes(text))
    fixed = {
        "model": str(folder),
        "load_format": "dummy",  # the first sync brings the weights
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # the default ignores temperature
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.rollout.tp,
        "dtype": config.model.dtype,
        "max_model_len": config.max_sequence_tokens,
        "enable_sleep_mode": config.memory.engine_sleep,
        "kv_cache_memory_bytes": int(float(config.memory.kv_cache_gib) * 2**30),
        "gpu_memory_utilization": 0.01,  # with a fixed cache, only a check on free memory
        "seed": config.run.seed,
    }
    known = [field.name for field in fields(EngineArgs)]
    for name in config.rollout.vllm:
        if name in fixed:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Remove it.")
        if name not in known:
            raise InputError(f"rollout.vllm.{name} is unknown to vLLM.{did_you_mean(name, known)}")
    defaults = {
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 8192,
    }
    return defaults | config.rollout.vllm | fixed


class VllmEngine:
    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        self._spec, self._world, self._tp = spec, world, config.rollout.tp
        self._llm = LLMEngine.from_engine_args(EngineArgs(**engine_arguments(config, spec)))
        (self._model,) = self._llm.apply_model(lambda model: model)
        self._running: dict[Key, str] = {}  # vLLM's own name for each request
        self._asleep: set[str] = set()

    def submit(self, request: Request) -> None:
        sampling = request.sampling
        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=sampling.max_tokens,
            stop_token_ids=list(sampling.stop_ids),
            seed=request.seed,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"type": "token", "prompt_token_ids": request.ids.tolist()}
        name = "{}.{}".format(*request.key)
        self._running[request.key] = self._llm.add_request(name, prompt, parameters)

    def step(self) -> list[Output]:
        outputs = []
        for result in self._llm.step():
            key, (done,) = Key(*map(int, result.request_id.split("."))), result.outputs
            if done.finish_reason not in ("stop", "length"):
                raise RunError(f"vLLM ended a request with the reason {done.finish_reason}.")
            del self._running[key]
            outputs.append(Output(key, done.token_ids, done.logprobs.logprobs, done.finish_reason))
        if not self._running:
            self._drain()
        return outputs

    def abort(self, keys: Collection[Key]) -> list[Output]:
        names = {key: self._running.pop(key) for key in keys}
        outputs = []
        for key, name in names.items():
            state = self._llm.output_processor.request_states[name]
            logprobs = state.logprobs_processor.logprobs.logprobs
            outputs.append(Output(key, state.detokenizer.output_token_ids, logprobs, None))
        self._llm.abort_request(list(names.values()), internal=True)
        if not self._running:
            self._drain()
        return outputs

    def sleep(self) -> int:
        # vLLM asserts that the device's free memory grew, so nobody may allocate meanwhile.
        self._world.barrier()
        self._llm.sleep(level=2)
        self._world.barrier()
        self._asleep = {"weights", "kv_cache"}
        return get_mem_allocator_instance().get_current_usage()

    @torch.no_grad()
    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        self._wake("weights")
        missing = {name for name, _ in self._model.named_parameters()}
        for bucket in buckets:
            missing -= self._model.load_weights(bucket.items())
        if missing:
            raise RunError(f"The weight sync left out {min(missing)}.")
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM kept its prefix cache: requests ran during a weight sync.")

    def wake(self) -> None:
        self._wake("kv_cache")

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Works the shard out afresh, so that it checks vLLM's loader instead of trusting it."""
        spec, tp, rank = self._spec, self._tp, self._world.rank % self._tp
        module = name.split(".")[-2]
        kv_parts = min(tp, spec.kv_heads)
        rows = {"q_proj": spec.heads * spec.head_dim // tp}
        rows |= dict.fromkeys(("k_proj", "v_proj"), spec.kv_heads * spec.head_dim // kv_parts)
        rows |= dict.fromkeys(("gate_proj", "up_proj"), spec.ffn // tp)
        for joined, parts in _JOINED.items():
            if module in parts:
                own = self._model.get_parameter(name.replace(module, joined))
                own = own.split([rows[part] for part in parts])[parts.index(module)]
                index = rank * kv_parts // tp if module in ("k_proj", "v_proj") else rank
                return own.equal(tensor.split(len(own))[index])
        own = self._model.get_parameter(name)
        if module in ("embed_tokens", "lm_head"):
            tensor = tensor[rank * len(own) : (rank + 1) * len(own)]
            return own[: len(tensor)].equal(tensor)
        return own.equal(tensor.chunk(tp, 1)[rank] if tensor.ndim == 2 else tensor)

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            self._llm.wake_up([part])
            self._asleep.remove(part)

    def _drain(self) -> None:
        """vLLM schedules a step ahead. Its blocks stay in use until that step is collected."""
        core = self._llm.engine_core.engine_core
        while core.batch_queue or core.scheduler.has_requests():
            self._llm.step()
