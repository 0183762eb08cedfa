"""vLLM inside the trainer's process. Consecutive ranks form its tensor-parallel replicas."""

import json
import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from megarl.cache import cached_folder
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Finish, Key
from megarl.engines.engine import Output, Request
from megarl.errors import InputError, RunError, did_you_mean
from megarl.memory.workload import ENGINE_SEQUENCES, ENGINE_TOKENS, KV_BLOCK
from megarl.models.spec import ModelSpec
from megarl.monitor.console import warn

# vLLM reads these as it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # megarl samples by itself
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.device_allocator import get_mem_allocator_instance
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request as VllmRequest
from vllm.v1.request import RequestStatus

from megarl.engines.vllm_burst import Burst, Decoder
from megarl.engines.vllm_windows import layer_windows

# These would warn of the trainer's own kernels, and of the tokenizer that we leave out on purpose.
for _logger in ("vllm.utils.jit_monitor", "vllm.renderers.base"):
    logging.getLogger(_logger).setLevel(logging.ERROR)

_FINISHES: dict[Any, Finish] = {
    RequestStatus.FINISHED_STOPPED: "stop",
    RequestStatus.FINISHED_LENGTH_CAPPED: "length",
}
# The tensors that vLLM joins into one, in its order.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def engine_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """`config` has no `auto` left in it."""
    # fp32 logits: in bf16, rounding alone would move a log-prob by up to 0.1.
    model_config = spec.vllm_config() | {"head_dtype": "float32"}
    # vLLM keys its compiled graphs by the model's path, so the path must not change between runs.
    text = json.dumps(model_config).encode()
    folder = cached_folder("vllm", text, lambda draft: (draft / "config.json").write_bytes(text))
    fixed = {
        "model": str(folder),
        "load_format": "dummy",  # the first sync brings the weights
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "async_scheduling": False,  # bursts keep the GPU busy instead
        "speculative_config": None,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.rollout.tp,
        "dtype": config.model.dtype,
        "max_model_len": config.max_sequence_tokens,
        "enable_sleep_mode": config.memory.engine_sleep,
        "kv_cache_memory_bytes": int(float(config.memory.kv_cache_gib) * 2**30),
        "gpu_memory_utilization": 0.01,  # with a fixed cache, only a check on free memory
        "seed": config.run.seed,
    }
    if any(spec.windows):
        fixed["disable_sliding_window"] = False
        # Without that manager all layers form one group, and the full ones get its window too.
        fixed["disable_hybrid_kv_cache_manager"] = None
    known = [argument.name for argument in fields(EngineArgs)]
    for name in config.rollout.vllm:
        if name in fixed:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Remove it.")
        if name not in known:
            raise InputError(f"rollout.vllm.{name} is unknown to vLLM.{did_you_mean(name, known)}")
    defaults = {
        "block_size": KV_BLOCK,  # half the default's hashing and bookkeeping between bursts
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "max_num_seqs": ENGINE_SEQUENCES,
        "max_num_batched_tokens": ENGINE_TOKENS,
    }
    return defaults | config.rollout.vllm | fixed


@dataclass
class _Running:
    theirs: Any  # vLLM's request, which has the tokens
    stops: frozenset[int]
    logprobs: list[float] = field(default_factory=list)  # of the tokens not yet handed over

    def output(self, key: Key, finish: Finish | None) -> Output:
        ids, logprobs, self.logprobs = self.theirs.output_token_ids, self.logprobs, []
        return Output(key, ids[len(ids) - len(logprobs) :], logprobs, finish)


class VllmEngine:
    """Drives vLLM's scheduler and model runner directly. The GPU works on between two steps."""

    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        spec = spec.up_to(config.max_sequence_tokens)
        self._spec, self._world, self._tp = spec, world, config.rollout.tp
        with layer_windows(spec.windows):
            self._llm = LLMEngine.from_engine_args(EngineArgs(**engine_arguments(config, spec)))
        self._core = self._llm.engine_core.engine_core
        runner = self._core.model_executor.driver_worker.model_runner
        self._model, self._decoder = runner.get_model(), Decoder(runner)
        self.tokens_per_step = self._decoder.longest
        self._core.scheduler.num_lookahead_tokens = self.tokens_per_step - 1
        if self.tokens_per_step == 1 and world.rank == 0:
            warn(f"vLLM's attention is {self._decoder.attention}: decoding can't run in bursts")
        self._requests: dict[str, Request] = {}
        self._running: dict[str, _Running] = {}
        self._burst: Burst | None = None
        self._finished: dict[Key, Output] = {}
        self._asleep: set[str] = set()
        self._salt: str | None = None

    def submit(self, request: Request) -> None:
        name, stops = _name(request.key), request.sampling.stop_ids
        limits = SamplingParams(max_tokens=request.sampling.max_tokens, stop_token_ids=list(stops))
        hasher = self._core.request_block_hasher
        theirs = VllmRequest(
            name, request.ids.tolist(), limits, None, cache_salt=self._salt, block_hasher=hasher
        )
        self._core.add_request(theirs)
        self._requests[name], self._running[name] = request, _Running(theirs, frozenset(stops))

    def step(self) -> list[Output]:
        self._collect()
        if self._core.scheduler.has_requests():
            self._burst = self._decoder.launch(self._core.scheduler.schedule(), self._requests)
        finished, self._finished = self._finished, {}
        return list(finished.values())

    def abort(self, keys: Collection[Key]) -> list[Output]:
        self._collect()
        names = [name for key in keys if (name := _name(key)) in self._running]
        self._core.abort_requests(names)
        for name in names:
            self._finish(name, None)
        return [self._finished.pop(key) for key in keys]

    def flush(self) -> list[Output]:
        self._collect()
        finished, self._finished = self._finished, {}
        rest = [r.output(self._requests[name].key, None) for name, r in self._running.items()]
        return [*finished.values(), *rest]

    def idle(self) -> bool:
        return not self._running and not self._finished

    def _collect(self) -> None:
        """Waits for the burst. vLLM gets each request's last token as if it were the only one."""
        if (burst := self._burst) is None:
            return
        self._burst, last = None, []
        for name, (ids, logprobs) in zip(burst.names, burst.result(), strict=True):
            running = self._running[name]
            theirs = running.theirs
            del ids[theirs.max_tokens - theirs.num_output_tokens :]
            if not running.stops.isdisjoint(ids):
                del ids[next(i for i, token in enumerate(ids, 1) if token in running.stops) :]
            running.logprobs += logprobs[: len(ids)]
            if earlier := ids[:-1]:
                theirs.append_output_token_ids(earlier)
                theirs.num_computed_tokens += len(earlier)
            last.append(ids[-1:])
        places = {name: i for i, name in enumerate(burst.names)}
        output = ModelRunnerOutput(burst.names, places, last)
        self._core.scheduler.update_from_output(burst.scheduled, output)
        for name in burst.names:
            if (theirs := self._running[name].theirs).is_finished():
                self._finish(name, _FINISHES[theirs.status])

    def _finish(self, name: str, finish: Finish | None) -> None:
        key, running = self._requests.pop(name).key, self._running.pop(name)
        self._finished[key] = running.output(key, finish)

    def sleep(self) -> None:
        # vLLM asserts that the device's free memory grew, so nobody may allocate meanwhile.
        self._world.barrier()
        self._llm.sleep(level=2)
        self._world.barrier()
        self._asleep = {"weights", "kv_cache"}

    def unmapped(self) -> int:
        blocks = get_mem_allocator_instance().pointer_to_data.values() if self._asleep else ()
        return sum(block.handle[1] for block in blocks if block.tag in self._asleep)

    @torch.no_grad()
    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        self._wake("weights")
        missing = {name for name, _ in self._model.named_parameters()}
        for bucket in buckets:
            missing -= self._model.load_weights(bucket.items())
        if missing:
            raise RunError(f"The weight sync left out {min(missing)}.")
        if self._running:  # their blocks must stay, and no later request may find them
            self._salt = str(int(self._salt or 0) + 1)
        elif not self._llm.reset_prefix_cache():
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


def _name(key: Key) -> str:
    return f"{key.group}.{key.member}"
