"""vLLM inside the trainer's process. Consecutive ranks form its tensor-parallel replicas."""

import json
import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.cache import cached_folder
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Finish, Key
from megarl.engines.engine import Output, Request
from megarl.engines.expert_names import expert_tensor
from megarl.engines.experts import EngineExperts
from megarl.engines.vllm_experts import DOWN, GATE_UP, expert_arguments, stacked_weights
from megarl.errors import InputError, RunError, did_you_mean
from megarl.memory.hardware import GIB
from megarl.memory.workload import ENGINE_SEQUENCES, ENGINE_TOKENS, KV_BLOCK
from megarl.models.spec import ModelSpec
from megarl.monitor.console import warn
from megarl.reshard.expert_weights import ExpertUpdate, replica_shards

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
from megarl.engines.vllm_routes import RouteRecorder
from megarl.engines.vllm_windows import layer_windows

# These would warn of the trainer's own kernels, and of the tokenizer that we leave out on purpose.
for _logger in ("vllm.utils.jit_monitor", "vllm.renderers.base"):
    logging.getLogger(_logger).setLevel(logging.ERROR)

_FINISHES: dict[Any, Finish] = {
    RequestStatus.FINISHED_STOPPED: "stop",
    RequestStatus.FINISHED_LENGTH_CAPPED: "length",
}
# The projections that vLLM fuses into one parameter, in its order.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def engine_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """vLLM's `EngineArgs` for a config that has no `auto` left in it."""
    defaults = {
        "block_size": KV_BLOCK,  # half the default's hashing and bookkeeping between bursts
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "max_num_seqs": ENGINE_SEQUENCES,
        "max_num_batched_tokens": ENGINE_TOKENS,
    }
    fixed = _fixed_arguments(config, spec)
    known = [argument.name for argument in fields(EngineArgs)]
    for name in config.rollout.vllm:
        if name == "enable_expert_parallel" and spec.router:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Use rollout.expert_parallel.")
        if name in fixed:
            raise InputError(f"rollout.vllm.{name} is set by megarl. Remove it.")
        if name not in known:
            raise InputError(f"rollout.vllm.{name} is unknown to vLLM.{did_you_mean(name, known)}")
    return defaults | config.rollout.vllm | fixed


def _fixed_arguments(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """The arguments that `rollout.vllm` may not change."""
    fixed = {
        "model": str(_model_folder(spec)),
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
        "kv_cache_memory_bytes": int(float(config.memory.kv_cache_gib) * GIB),
        "gpu_memory_utilization": 0.01,  # with a fixed cache, only a check on free memory
        "seed": config.run.seed,
    }
    if any(spec.windows):
        fixed["disable_sliding_window"] = False
        # Without that manager all layers form one group, and the full ones get its window too.
        fixed["disable_hybrid_kv_cache_manager"] = None
    if spec.router:
        fixed |= expert_arguments(config, spec)
    return fixed


def _model_folder(spec: ModelSpec) -> Path:
    """A folder that holds the model's config.json, and no weights."""
    # fp32 logits: in bf16, rounding alone would move a log-prob by up to 0.1.
    model_config = spec.vllm_config() | {"head_dtype": "float32"}
    text = json.dumps(model_config).encode()
    # vLLM keys its compiled graphs by the model's path, so the path must not change between runs.
    return cached_folder("vllm", text, lambda draft: (draft / "config.json").write_bytes(text))


@dataclass
class _Running:
    """A request that vLLM is working on."""

    vllm_request: Any  # which holds the tokens
    stop_ids: frozenset[int]
    logprobs: list[float] = field(default_factory=list)  # of the tokens not yet returned

    def count_kept(self, ids: list[int]) -> int:
        """How many of a burst's tokens belong to the response, which may end among them."""
        tokens_left = self.vllm_request.max_tokens - self.vllm_request.num_output_tokens
        ids = ids[:tokens_left]
        if self.stop_ids.isdisjoint(ids):
            return len(ids)
        return next(count for count, token in enumerate(ids, 1) if token in self.stop_ids)

    def take_output(self, key: Key, finish: Finish | None) -> Output:
        """Returns the tokens that no earlier output had."""
        logprobs = self.logprobs
        self.logprobs = []
        ids = self.vllm_request.output_token_ids
        return Output(key, ids[len(ids) - len(logprobs) :], logprobs, finish)


class VllmEngine:
    """An `Engine` that drives vLLM's scheduler and model runner directly.

    Each `step` collects one burst and launches the next, so the GPU works between two steps.
    """

    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        spec = spec.up_to(config.max_sequence_tokens)
        self._spec = spec
        self._world = world
        self._tp = config.rollout.tp
        with layer_windows(spec.windows):
            self._llm = LLMEngine.from_engine_args(EngineArgs(**engine_arguments(config, spec)))
        self._core = self._llm.engine_core.engine_core
        worker = self._core.model_executor.driver_worker
        self._model = worker.model_runner.get_model()
        self._experts = None
        recorder = None
        if spec.router:
            shard = replica_shards(spec, config.rollout)[world.rank % self._tp]
            self._experts = EngineExperts(stacked_weights(self._model, spec, shard))
            if config.algorithm.replays_engine_routes:
                recorder = RouteRecorder(worker, spec.router.experts)
        self._routes = recorder.log if recorder else None
        self._decoder = Decoder(worker.model_runner, recorder)
        self.tokens_per_step = self._decoder.max_steps
        self._core.scheduler.num_lookahead_tokens = self.tokens_per_step - 1
        if self.tokens_per_step == 1 and world.rank == 0:
            warn(f"vLLM's attention is {self._decoder.attention}: decoding can't run in bursts")
        self._requests: dict[str, Request] = {}  # by vLLM's request id, as is the next
        self._running: dict[str, _Running] = {}
        self._burst: Burst | None = None
        self._finished: dict[Key, Output] = {}
        self._asleep: set[str] = set()  # vLLM's tags for the memory that is freed
        self._cache_salt: str | None = None  # only requests with equal salts share prefixes

    def submit(self, request: Request) -> None:
        request_id = _request_id(request.key)
        sampling = request.sampling
        limits = SamplingParams(
            max_tokens=sampling.max_tokens, stop_token_ids=list(sampling.stop_ids)
        )
        vllm_request = VllmRequest(
            request_id,
            request.ids.tolist(),
            limits,
            None,
            cache_salt=self._cache_salt,
            block_hasher=self._core.request_block_hasher,
        )
        self._core.add_request(vllm_request)
        self._requests[request_id] = request
        self._running[request_id] = _Running(vllm_request, frozenset(sampling.stop_ids))

    def step(self) -> list[Output]:
        self._collect_burst()
        if self._core.scheduler.has_requests():
            self._burst = self._decoder.launch(self._core.scheduler.schedule(), self._requests)
        return self._take_finished()

    def abort(self, keys: Collection[Key]) -> list[Output]:
        self._collect_burst()
        request_ids = [_request_id(key) for key in keys]
        unfinished = [request_id for request_id in request_ids if request_id in self._running]
        self._core.abort_requests(unfinished)
        for request_id in unfinished:
            self._finish(request_id, None)
        return [self._finished.pop(key) for key in keys]

    def flush(self) -> list[Output]:
        self._collect_burst()
        outputs = self._take_finished()
        for request_id in self._running:
            outputs.append(self._take_output(request_id, None))
        return outputs

    def idle(self) -> bool:
        return not self._running and not self._finished

    def sleep(self) -> None:
        # vLLM asserts that the device's free memory grew, so nobody may allocate meanwhile.
        self._world.barrier()
        self._llm.sleep(level=2)  # this level discards the weights too
        self._world.barrier()
        self._asleep = {"weights", "kv_cache"}

    def unmapped(self) -> int:
        if not self._asleep:
            return 0
        blocks = get_mem_allocator_instance().pointer_to_data.values()
        # A handle's second field is the block's size.
        return sum(block.handle[1] for block in blocks if block.tag in self._asleep)

    @torch.no_grad()
    def load_weights(
        self, buckets: Iterable[dict[str, Tensor]], experts: ExpertUpdate | None = None
    ) -> None:
        self._wake("weights")
        missing = {name for name, _ in self._model.named_parameters()}
        if self._experts:
            buckets = self._experts.load(buckets, experts)
            missing = {name for name in missing if not name.endswith((GATE_UP, DOWN))}
        for bucket in buckets:
            missing -= self._model.load_weights(bucket.items())
        if missing:
            raise RunError(f"The weight sync left out {min(missing)}.")
        if self._running:  # their blocks must stay, and no later request may find them
            self._cache_salt = str(int(self._cache_salt or 0) + 1)
        elif not self._llm.reset_prefix_cache():
            raise RunError("vLLM kept its prefix cache: requests ran during a weight sync.")

    def wake(self) -> None:
        self._wake("kv_cache")

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Compares with a shard that is worked out here, so as to check vLLM's loader too."""
        named = expert_tensor(name)
        if named and self._experts:
            return self._experts.holds(named, tensor)
        name = name.replace(".router.layer.", ".gate.")  # vLLM renames Granite's router
        tp_rank = self._world.rank % self._tp
        module = name.split(".")[-2]
        for fused, parts in _FUSED.items():
            if module in parts:
                parameter = self._model.get_parameter(name.replace(module, fused))
                shards = parameter.split([self._shard_rows(part, name) for part in parts])
                shard = shards[parts.index(module)]
                # With fewer KV heads than ranks, consecutive ranks hold the same shard.
                index = tp_rank * self._shard_count(module) // self._tp
                return shard.equal(tensor.split(len(shard))[index])

        shard = self._model.get_parameter(name)
        if module in ("embed_tokens", "lm_head"):
            expected = tensor[tp_rank * len(shard) : (tp_rank + 1) * len(shard)]
            return shard[: len(expected)].equal(expected)  # vLLM pads the vocabulary
        if module in ("o_proj", "down_proj") and tensor.ndim == 2:
            return shard.equal(tensor.chunk(self._tp, 1)[tp_rank])
        return shard.equal(tensor.to(shard.dtype))  # a router may be kept in float32

    def _shard_count(self, projection: str) -> int:
        """The number of different shards of a projection, over the replica's ranks."""
        if projection in ("k_proj", "v_proj"):
            return min(self._tp, self._spec.kv_heads)
        return self._tp

    def _shard_rows(self, projection: str, name: str) -> int:
        """The rows that one rank holds of a projection in `_FUSED`, beside the tensor `name`."""
        spec = self._spec
        ffn = spec.shared_ffn if ".shared_expert" in name else spec.ffn
        whole_rows = {
            "q_proj": spec.heads * spec.head_dim,
            "k_proj": spec.kv_heads * spec.head_dim,
            "v_proj": spec.kv_heads * spec.head_dim,
            "gate_proj": ffn,
            "up_proj": ffn,
        }
        return whole_rows[projection] // self._shard_count(projection)

    def _collect_burst(self) -> None:
        """Waits for the burst under way, if any, and records its tokens.

        vLLM's scheduler expects one token a step. So all but a request's last token are appended
        to it directly, and the scheduler gets the last one as if it were the only one.
        """
        burst = self._burst
        if burst is None:
            return
        self._burst = None

        last_tokens = []
        for request_id, (ids, logprobs) in zip(burst.request_ids, burst.result(), strict=True):
            running = self._running[request_id]
            kept = running.count_kept(ids)
            ids = ids[:kept]
            running.logprobs += logprobs[:kept]
            if kept > 1:
                running.vllm_request.append_output_token_ids(ids[:-1])
                running.vllm_request.num_computed_tokens += kept - 1
            last_tokens.append(ids[-1:])

        if self._routes and burst.passes:
            self._routes.add(burst.passes)

        rows = {request_id: row for row, request_id in enumerate(burst.request_ids)}
        output = ModelRunnerOutput(burst.request_ids, rows, last_tokens)
        self._core.scheduler.update_from_output(burst.scheduled, output)
        for request_id in burst.request_ids:
            vllm_request = self._running[request_id].vllm_request
            if vllm_request.is_finished():
                self._finish(request_id, _FINISHES[vllm_request.status])

    def _finish(self, request_id: str, finish: Finish | None) -> None:
        output = self._take_output(request_id, finish)
        self._finished[output.key] = output
        del self._requests[request_id]
        del self._running[request_id]
        if self._routes:
            self._routes.forget(request_id)

    def _take_output(self, request_id: str, finish: Finish | None) -> Output:
        running = self._running[request_id]
        output = running.take_output(self._requests[request_id].key, finish)
        if self._routes and output.ids:
            routes = self._routes.take(request_id, running.vllm_request.num_tokens - 1)
            return replace(output, routes=routes)
        return output

    def _take_finished(self) -> list[Output]:
        outputs = list(self._finished.values())
        self._finished = {}
        return outputs

    def _wake(self, tag: str) -> None:
        if tag in self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            self._llm.wake_up([tag])
            self._asleep.remove(tag)


def _request_id(key: Key) -> str:
    return f"{key.group}.{key.member}"
