"""Decoding in bursts: many tokens for each decision of vLLM's scheduler.

By itself vLLM returns to its scheduler after every token, at a cost in Python for each request
that exceeds a small model's time on the GPU. While every request is decoding, nothing in the next
step depends on the host. So the model's step is repeated on vLLM's own buffers and CUDA graphs,
and the host looks at the tokens once. A response that ends within a burst keeps its row, but reads
no more of the KV cache, and its further tokens are dropped.

A burst's last few steps are its tail. The host takes the tokens before them and schedules the next
burst meanwhile, so that the GPU needn't wait for that. A response that ends in a tail thus has a
row in the next burst too, which is ignored.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer

from megarl.engines.engine import Request
from megarl.engines.route_log import Passes
from megarl.engines.vllm_fused import is_fused
from megarl.engines.vllm_routes import RouteRecorder
from megarl.kernels.decode_inputs_triton import advance
from megarl.kernels.sampling_triton import draw
from megarl.memory.workload import TAIL_TOKENS


class Drawn:
    """The tokens of some steps, on their way to the host."""

    def __init__(self, rows: dict[str, int], tokens: Tensor, logprobs: Tensor) -> None:
        """Both tensors are [steps, rows]. `rows` has the requests whose tokens count, by id."""
        self.rows = rows
        self._copies = [each.to("cpu", non_blocking=True) for each in (tokens, logprobs)]
        self._copied = torch.cuda.Event()
        self._copied.record()

    def result(self) -> list[tuple[str, list[int], list[float]]]:
        """Waits for the GPU, and returns each request's id, its new tokens and their log-probs."""
        self._copied.synchronize()
        tokens, logprobs = (each.numpy().T.tolist() for each in self._copies)
        return [(request_id, tokens[row], logprobs[row]) for request_id, row in self.rows.items()]


class Burst(NamedTuple):
    """The decoding steps of one launch, which the GPU may still be running."""

    scheduled: Any  # vLLM's SchedulerOutput
    passes: Passes | None  # the routes, if those are recorded. They arrive before the head
    head: Drawn
    tail: Drawn | None  # it shares the dict `rows` with the head

    def disown(self, request_id: str) -> None:
        """Voids the row of a request that has ended. An episode's next turn has the same id."""
        self.head.rows.pop(request_id, None)
        self.scheduled.num_scheduled_tokens.pop(request_id, None)


class Decoder:
    """Launches bursts on `runner`, which is vLLM's GPUModelRunner."""

    def __init__(self, runner: Any, recorder: RouteRecorder | None, burst_tokens: int) -> None:
        self._runner = runner
        self._recorder = recorder
        # Sliding layers and full ones are in groups of their own, each with its block table.
        kernels = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
        self.attention = " and ".join(sorted(kernels))
        # Other kernels plan each step on the host, and can't be queued ahead.
        self.max_steps = burst_tokens if self.attention == "FLASH_ATTN" else 1
        # A response that ends needs its routes at once, and they come with a burst's last step.
        self._has_tails = self.max_steps > TAIL_TOKENS and not recorder
        self.lookahead = self.max_steps - 1 + TAIL_TOKENS * self._has_tails

    @torch.inference_mode()
    def launch(
        self, scheduled: Any, requests: Mapping[str, Request], in_tail: Collection[str]
    ) -> Burst | None:
        """Queues the scheduled step and the rest of its burst, without waiting for the GPU.

        Each request must have KV blocks for `lookahead` tokens beyond those scheduled. Those
        `in_tail` have a tail's tokens that the scheduler doesn't know of yet.
        """
        runner = self._runner
        _count_tails(scheduled.scheduled_cached_reqs, in_tail)
        runner.execute_model(scheduled)
        state = runner.execute_model_state
        runner.execute_model_state = None
        if state is None:  # the step only removed finished requests
            return None

        batch = state.input_batch
        rows = batch.num_reqs
        batch_requests = [requests[request_id] for request_id in batch.req_ids]
        lengths = batch.seq_lens_cpu_upper_bound[:rows].numpy().copy()
        sampled = (lengths >= batch.prefill_len_np).tolist()  # not while a prompt is partly unread
        counted = {request_id: row for row, request_id in enumerate(batch.req_ids) if sampled[row]}
        possible = 1 if batch.is_prefilling_np.any() else self._count_steps(batch_requests, lengths)
        steps = min(possible, self.max_steps)
        # A tail's rows are scheduled again unseen, so the model must have positions beyond it.
        head_steps = steps - TAIL_TOKENS if self._has_tails and possible > steps else steps

        sample = _Sampler(batch_requests, runner.vocab_size, runner.device)
        tokens = torch.empty(steps, rows, dtype=torch.int64, device=runner.device)
        logprobs = torch.empty_like(tokens, dtype=torch.float32)
        accepted = _upload(sampled, torch.int32, runner.device)
        rejected = torch.zeros_like(accepted)
        stop_lists = frozenset(request.sampling.stop_ids for request in batch_requests)
        is_stop = _shared_stops(stop_lists, runner.vocab_size, runner.device)
        hidden = state.hidden_states[batch.logits_indices]
        positions = batch.positions[batch.logits_indices]
        for step, (step_tokens, step_logprobs) in enumerate(zip(tokens, logprobs, strict=True), 1):
            if self._recorder:
                self._recorder.note_pass(batch)
            sample(runner.model.compute_logits(hidden), positions, step_tokens, step_logprobs)
            runner.postprocess_sampled(
                batch.idx_mapping, step_tokens[:, None], accepted, rejected, batch.query_start_loc
            )
            if step == head_steps:
                passes = self._recorder.download(scheduled, batch) if self._recorder else None
                head = Drawn(counted, tokens[:step], logprobs[:step])
            if step < steps:
                advance(step_tokens, is_stop, batch.input_ids, batch.positions, batch.seq_lens)
                hidden = self._decode(batch)[:rows]
                positions = batch.positions[:rows]

        tail = None
        if head_steps < steps:
            tail = Drawn(counted, tokens[head_steps:], logprobs[head_steps:])
        return Burst(scheduled, passes, head, tail)

    def _count_steps(self, requests: Sequence[Request], lengths: np.ndarray) -> int:
        """The steps that some request can use, and for which the model has positions."""
        final_lengths = [len(request.ids) + request.sampling.max_tokens for request in requests]
        tokens_left = np.array(final_lengths) - lengths
        positions_left = self._runner.max_model_len - lengths.max()
        return int(np.clip(tokens_left.max(), 1, positions_left))  # all may end in a tail

    def _decode(self, batch: Any) -> Tensor:
        """Runs the model on the batch's next inputs, as vLLM's `execute_model` would."""
        runner = self._runner
        rows = batch.num_reqs
        batch.seq_lens_cpu_upper_bound[:rows] += 1
        slots = runner.block_tables.compute_slot_mappings(
            batch.idx_mapping,
            batch.query_start_loc,
            batch.positions,
            batch.num_tokens_after_padding,
        )
        graph = runner.cudagraph_manager.dispatch(rows, rows, 1, 0)
        if graph.cg_mode == CUDAGraphMode.FULL and is_fused(runner):  # which plans for itself
            return runner.cudagraph_manager.run_fullgraph(graph)
        # The burst's first step gathered them, with the blocks of all its steps.
        padded_rows = batch.num_reqs_after_padding
        tables = tuple(table[:padded_rows] for table in runner.block_tables.input_block_tables)
        metadata = runner.model_state.prepare_attn(
            batch, graph.cg_mode, tables, slots, runner.attn_groups, runner.kv_cache_config
        )
        if graph.cg_mode == CUDAGraphMode.FULL:
            return runner.cudagraph_manager.run_fullgraph(graph)
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=batch.num_tokens_after_padding,
            cudagraph_runtime_mode=graph.cg_mode,
            slot_mapping=build_slot_mappings_by_layer(slots, runner.kv_cache_config),
        ):
            return runner.model(
                input_ids=batch.input_ids,
                positions=batch.positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )


class _Sampler:
    """Draws a token for each request of a batch, and gives its log-prob.

    It replaces vLLM's sampler, whose log-probs cost more passes and a Python object a token.
    """

    def __init__(self, requests: Sequence[Request], vocab: int, device: torch.device) -> None:
        seeds = [request.seed for request in requests]
        temperatures = [request.sampling.temperature for request in requests]
        top_k = [min(request.sampling.top_k or vocab, vocab) for request in requests]
        top_p = [request.sampling.top_p for request in requests]
        self._seeds = _upload(seeds, torch.int64, device)
        self._temperatures = _upload(temperatures, torch.float32, device)
        self._top_k = _upload(top_k, torch.int32, device) if min(top_k) < vocab else None
        self._top_p = _upload(top_p, torch.float32, device) if min(top_p) < 1 else None

    def __call__(self, logits: Tensor, positions: Tensor, tokens: Tensor, logprobs: Tensor) -> None:
        """Writes its results into `tokens` and `logprobs`."""
        temperatures = self._temperatures
        if self._top_k is not None or self._top_p is not None:
            tempered = logits / temperatures.where(temperatures > 0, 1)[:, None]
            logits = apply_top_k_top_p(tempered, self._top_k, self._top_p)
            temperatures = temperatures.sign()  # already applied, so 1, or still 0 for greedy
        draw(logits, temperatures, self._seeds, positions, tokens, logprobs)


def _count_tails(continued: Any, in_tail: Collection[str]) -> None:
    """Corrects the lengths that the runner has on the host. Those on the GPU include the tails."""
    for place, request_id in enumerate(continued.req_ids):
        if request_id in in_tail:
            continued.num_computed_tokens[place] += TAIL_TOKENS


@lru_cache(maxsize=8)
def _shared_stops(
    stop_lists: frozenset[tuple[int, ...]], vocab: int, device: torch.device
) -> Tensor:
    """For each token, whether it is in all of the lists."""
    is_stop = np.all([np.isin(np.arange(vocab), ids) for ids in stop_lists], 0)
    return torch.from_numpy(is_stop).to(device)


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies values to the GPU without making the host wait."""
    return torch.tensor(values, dtype=dtype, pin_memory=True).to(device, non_blocking=True)
