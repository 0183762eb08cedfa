"""The fast engine, which reaches into one version of vLLM to decode in bursts."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Finish, Key
from megarl.engines.choice import fuses_decoding
from megarl.engines.engine import Output, Request
from megarl.engines.vllm_base import VllmBase, request_name
from megarl.memory.workload import BURST_TOKENS, EPISODE_BURST_TOKENS
from megarl.models.spec import ModelSpec
from megarl.monitor.console import warn

os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"

from vllm import SamplingParams
from vllm.device_allocator import get_mem_allocator_instance
from vllm.model_executor.warmup import kernel_warmup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request as VllmRequest
from vllm.v1.request import RequestStatus

from megarl.engines.vllm_burst import Burst, Decoder, Drawn
from megarl.engines.vllm_experts import holds_bias
from megarl.engines.vllm_fp8 import FUSED
from megarl.engines.vllm_fused import fused_decoding
from megarl.engines.vllm_routes import RouteRecorder

# Where the CUTLASS DSL is installed, each start would compile router kernels for other models.
kernel_warmup._LL_BF16_WARMUP_MODEL_SHAPES = ()

_FINISHES: dict[Any, Finish] = {
    RequestStatus.FINISHED_STOPPED: "stop",
    RequestStatus.FINISHED_LENGTH_CAPPED: "length",
}


@dataclass
class _Running:
    """A request that vLLM is working on."""

    vllm_request: Any  # which holds the tokens
    stop_ids: frozenset[int]
    logprobs: list[float] = field(default_factory=list)  # of the tokens not yet returned

    def keep(self, ids: list[int], logprobs: list[float]) -> list[int]:
        """Returns the new tokens up to the response's end, and notes their log-probs."""
        ids = ids[: self.tokens_left]
        if not self.stop_ids.isdisjoint(ids):
            last = next(place for place, token in enumerate(ids) if token in self.stop_ids)
            ids = ids[: last + 1]
        self.logprobs += logprobs[: len(ids)]
        return ids

    @property
    def tokens_left(self) -> int:
        return self.vllm_request.max_tokens - self.vllm_request.num_output_tokens

    def extend(self, ids: list[int]) -> None:
        """Gives vLLM's request more tokens, past its scheduler, which expects one a step."""
        self.vllm_request.append_output_token_ids(ids)
        if self.vllm_request.status == RequestStatus.RUNNING:  # a pre-empted one has no cache
            self.vllm_request.num_computed_tokens += len(ids)

    def take_output(self, key: Key, finish: Finish | None) -> Output:
        """Returns the tokens that no earlier output had."""
        logprobs = self.logprobs
        self.logprobs = []
        ids = self.vllm_request.output_token_ids
        return Output(key, ids[len(ids) - len(logprobs) :], logprobs, finish)


class VllmEngine(VllmBase):
    """An `Engine` that drives vLLM's scheduler and model runner directly.

    Each `step` collects one burst and launches the next, so the GPU works between two steps.
    """

    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        records_routes = spec.router and config.algorithm.replays_engine_routes
        own: dict[str, Any] = {}
        if records_routes:
            own["worker_cls"] = "megarl.engines.vllm_worker.RoutingWorker"
            if all(spec.up_to(config.max_sequence_tokens).windows):
                # A hit would skip tokens whose blocks, and routes, are gone.
                own["enable_prefix_caching"] = False
        with _decoding(config, spec, world):
            super().__init__(config, spec, world, own)
        self._core = self._llm.engine_core.engine_core
        worker = self._core.model_executor.driver_worker
        recorder = None
        if spec.router and records_routes:
            recorder = RouteRecorder(worker, spec.router.experts)
        self._routes = recorder.log if recorder else None
        burst_tokens = EPISODE_BURST_TOKENS if config.rollout.has_episodes else BURST_TOKENS
        self._decoder = Decoder(worker.model_runner, recorder, burst_tokens)
        self.tokens_per_step = self._decoder.max_steps
        self._core.scheduler.num_lookahead_tokens = self._decoder.lookahead
        if self.tokens_per_step == 1 and world.rank == 0:
            warn(
                f"bursts are off, so generation is slower: vLLM's attention is "
                f"{self._decoder.attention}. They need FLASH_ATTN, and so model.dtype=bfloat16."
            )
        self._requests: dict[str, Request] = {}  # by vLLM's request id, as is the next
        self._running: dict[str, _Running] = {}
        self._burst: Burst | None = None
        self._finished: dict[Key, Output] = {}

    def submit(self, request: Request) -> None:
        request_id = request_name(request.key)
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
        tail = self._collect_head()
        if self._core.scheduler.has_requests():
            scheduled = self._core.scheduler.schedule()
            self._burst = self._decoder.launch(scheduled, self._requests, tail.rows if tail else ())
        self._collect_tail(tail)
        if not self._running:  # an idle engine has nothing under way
            self._collect_burst()
        return self._take_finished()

    def abort(self, keys: Collection[Key]) -> list[Output]:
        self._collect_burst()
        request_ids = [request_name(key) for key in keys]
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

    def unmapped(self) -> int:
        if not self._asleep:
            return 0
        blocks = get_mem_allocator_instance().pointer_to_data.values()
        # A handle's second field is the block's size.
        return sum(block.handle[1] for block in blocks if block.tag in self._asleep)

    def _holds_dense(self, name: str, tensor: Tensor) -> bool:
        """Compares with a shard that is worked out here, so as to check vLLM's loader too."""
        name = name.replace(".router.layer.", ".gate.")  # vLLM renames Granite's router
        if self._spec.family == "gpt_oss":
            name = name.replace(".self_attn.", ".attn.").replace(".embed_tokens.", ".embedding.")
        tp_rank = self._world.rank % self._tp
        if name.endswith("_proj_bias"):
            return holds_bias(self._model, self._shard, name, tensor)
        module = name.split(".")[-2]
        if module in FUSED:  # as in Phi's files
            parts = FUSED[module]
            rows = [self._shard_rows(part, name) * self._shard_count(part) for part in parts]
            pieces = zip(parts, tensor.split(rows), strict=True)
            return all(self._holds_dense(name.replace(module, part), x) for part, x in pieces)
        for fused, parts in FUSED.items():
            if module in parts:
                parameter = self._model.get_parameter(name.replace(module, fused))
                shards = parameter.split([self._shard_rows(part, name) for part in parts])
                shard = shards[parts.index(module)]
                # With fewer KV heads than ranks, consecutive ranks hold the same shard.
                index = tp_rank * self._shard_count(module) // self._tp
                return shard.equal(tensor.split(len(shard))[index])

        shard = self._model.get_parameter(name)
        if module in ("embed_tokens", "embedding", "lm_head") or name.endswith(".sinks"):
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
        """The rows that one rank holds of a projection in `FUSED`, beside the tensor `name`."""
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
        """Waits for the burst under way, if any, and records its tokens."""
        self._collect_tail(self._collect_head())

    def _collect_head(self) -> Drawn | None:
        """Records a burst up to its tail, and returns that. The scheduler gets the last tokens."""
        burst = self._burst
        if burst is None:
            return None
        self._burst = None

        scheduled_ids = burst.scheduled.num_scheduled_tokens
        last_tokens: dict[str, list[int]] = {request_id: [] for request_id in scheduled_ids}
        for request_id, ids, logprobs in burst.head.result():
            running = self._running[request_id]
            *earlier, last = running.keep(ids, logprobs)
            running.extend(earlier)
            last_tokens[request_id] = [last]

        if self._routes and burst.passes:
            self._routes.add(burst.passes)

        places = {request_id: place for place, request_id in enumerate(last_tokens)}
        output = ModelRunnerOutput(list(places), places, list(last_tokens.values()))
        self._core.scheduler.update_from_output(burst.scheduled, output)
        for request_id in burst.head.rows:
            vllm_request = self._running[request_id].vllm_request
            if vllm_request.is_finished():
                self._finish(request_id, _FINISHES[vllm_request.status])
        return burst.tail

    def _collect_tail(self, tail: Drawn | None) -> None:
        """Waits for a burst's tail and records its tokens. The next burst may be under way."""
        if tail is None:
            return
        for request_id, ids, logprobs in tail.result():
            running = self._running.get(request_id)
            if running is None:  # it ended in the head
                continue
            kept = running.keep(ids, logprobs)
            running.extend(kept)
            if kept[-1] in running.stop_ids:
                self._end_in_tail(request_id, "stop")
            elif not running.tokens_left:
                self._end_in_tail(request_id, "length")

    def _end_in_tail(self, request_id: str, finish: Finish) -> None:
        self._core.abort_requests([request_id])
        self._finish(request_id, finish)
        if self._burst:
            self._burst.disown(request_id)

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


def _decoding(config: Config, spec: ModelSpec, world: World) -> AbstractContextManager[None]:
    """What vLLM must start in."""
    if not fuses_decoding(config, spec, torch.cuda.get_device_capability(world.device)):
        return nullcontext()
    return fused_decoding(config, spec, world.device)
