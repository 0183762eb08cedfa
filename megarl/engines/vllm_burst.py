"""Many tokens for each decision of vLLM's scheduler.

By itself vLLM returns to its scheduler after every token, at a cost in Python for each request
that exceeds a small model's time on the GPU. While every request is decoding, nothing in the next
step depends on the host. So the model's step is repeated on vLLM's own buffers and CUDA graphs,
and the host looks at the tokens once. A response that ends within a burst has its tail cut off.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import prepare_pos_seq_lens

from megarl.engines.engine import Request
from megarl.kernels.sampling_triton import draw
from megarl.memory.workload import BURST_TOKENS


@dataclass(frozen=True)
class Burst:
    """Work that the GPU may still be doing."""

    scheduled: Any  # vLLM's SchedulerOutput
    names: list[str]
    drew: list[bool]  # false for a prompt that is not yet through
    tokens: Tensor  # [steps, requests], on their way to the host
    logprobs: Tensor
    copied: torch.cuda.Event

    def result(self) -> list[tuple[list[int], list[float]]]:
        """Each request's new tokens and their log-probs."""
        self.copied.synchronize()
        rows = zip(self.drew, self.tokens.T.tolist(), self.logprobs.T.tolist(), strict=True)
        return [(ids, logprobs) if drew else ([], []) for drew, ids, logprobs in rows]


class Decoder:
    def __init__(self, runner: Any) -> None:
        """`runner` is vLLM's GPUModelRunner."""
        self._runner = runner
        # Sliding layers and full ones are in groups of their own, each with its block table.
        kernels = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
        self.attention = " and ".join(sorted(kernels))
        # Other kernels plan each step on the host, and can't be queued ahead.
        self.longest = BURST_TOKENS if self.attention == "FLASH_ATTN" else 1

    @torch.inference_mode()
    def launch(self, scheduled: Any, requests: Mapping[str, Request]) -> Burst | None:
        """Each request must have KV blocks for `longest - 1` tokens beyond those scheduled."""
        runner = self._runner
        runner.execute_model(scheduled)
        state, runner.execute_model_state = runner.execute_model_state, None
        if state is None:  # it only had finished requests to forget
            return None
        batch = state.input_batch
        rows, asked = batch.num_reqs, [requests[name] for name in batch.req_ids]
        lengths = batch.seq_lens_cpu_upper_bound[:rows].numpy().copy()
        drew, steps = lengths >= batch.prefill_len_np, 1
        if not batch.is_prefilling_np.any():
            wanted = np.array([len(r.ids) + r.sampling.max_tokens for r in asked]) - lengths
            steps = int(min(self.longest, wanted.max(), runner.max_model_len - lengths.max()))

        sampler = _Sampler(asked, runner.vocab_size, runner.device)
        tokens = torch.empty(steps, rows, dtype=torch.int64, device=runner.device)
        logprobs = torch.empty_like(tokens, dtype=torch.float32)
        accepted = _upload(drew.tolist(), torch.int32, runner.device)
        rejected = torch.zeros_like(accepted)
        hidden, positions = (
            x[batch.logits_indices] for x in (state.hidden_states, batch.positions)
        )
        for step, (ids, scores) in enumerate(zip(tokens, logprobs, strict=True), 1):
            sampler(runner.model.compute_logits(hidden), positions, ids, scores)
            runner.postprocess_sampled(
                batch.idx_mapping, ids[:, None], accepted, rejected, batch.query_start_loc
            )
            if step < steps:
                hidden, positions = self._decode(batch, ids)[:rows], batch.positions[:rows]

        on_host = [x.to("cpu", non_blocking=True) for x in (tokens, logprobs)]
        (copied := torch.cuda.Event()).record()
        return Burst(scheduled, batch.req_ids, drew.tolist(), on_host[0], on_host[1], copied)

    def _decode(self, batch: Any, ids: Tensor) -> Tensor:
        """What execute_model does for the same requests, one token on."""
        runner, rows = self._runner, batch.num_reqs
        batch.input_ids[:rows] = ids
        batch.seq_lens_cpu_upper_bound[:rows] += 1
        prepare_pos_seq_lens(
            batch.idx_mapping,
            batch.query_start_loc,
            runner.req_states.num_computed_tokens.gpu,
            runner.input_buffers.positions,
            runner.input_buffers.seq_lens,
        )
        tables, slots = runner.prepare_attn(batch)
        graph = runner.cudagraph_manager.dispatch(rows, rows, 1, 0)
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
            inputs = {"input_ids": batch.input_ids, "positions": batch.positions}
            return runner.model(**inputs, inputs_embeds=None, intermediate_tensors=None)


class _Sampler:
    """Takes the place of vLLM's, whose log-probs cost more passes and a Python object a token."""

    def __init__(self, requests: Sequence[Request], vocab: int, device: torch.device) -> None:
        samplings = [request.sampling for request in requests]
        self._seeds = _upload([request.seed for request in requests], torch.int64, device)
        self._temperatures = _upload([s.temperature for s in samplings], torch.float32, device)
        top_k, top_p = (
            [min(s.top_k or vocab, vocab) for s in samplings],
            [s.top_p for s in samplings],
        )
        self._top_k = _upload(top_k, torch.int32, device) if min(top_k) < vocab else None
        self._top_p = _upload(top_p, torch.float32, device) if min(top_p) < 1 else None

    def __call__(self, logits: Tensor, positions: Tensor, tokens: Tensor, logprobs: Tensor) -> None:
        temperatures = self._temperatures
        if self._top_k is not None or self._top_p is not None:
            tempered = logits / temperatures.where(temperatures > 0, 1)[:, None]
            logits = apply_top_k_top_p(tempered, self._top_k, self._top_p)
            temperatures = temperatures.sign()
        draw(logits, temperatures, self._seeds, positions, tokens, logprobs)


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, pin_memory=True).to(device, non_blocking=True)
