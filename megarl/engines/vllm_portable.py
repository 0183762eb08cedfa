"""The portable engine, which calls vLLM's public API and so suits many versions and models."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Finish, Key, Routes, route_dtype
from megarl.engines.engine import Output, Request
from megarl.engines.vllm_base import VllmBase, request_name
from megarl.errors import RunError
from megarl.memory.hardware import GIB
from megarl.models.spec import ModelSpec

# isort: split

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that no two lengths give one seed


@dataclass
class _Running:
    """A request that vLLM is working on, and what no output has had yet."""

    key: Key
    vllm_id: str  # its name, with a suffix of vLLM's
    wants_routes: bool
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    chunks_taken: int = 0  # of its routes, which vLLM collects in a chunk for each step
    routes_taken: int = 0  # the tokens in those chunks


class PortableEngine(VllmBase):
    """An `Engine` in which vLLM schedules and samples by itself, a token at a time."""

    tokens_per_step = 1

    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        self._records_routes = bool(spec.router and config.algorithm.replays_engine_routes)
        own: dict[str, Any] = {"logprobs_mode": "processed_logprobs", "stream_interval": 1}
        if self._records_routes:
            own["enable_return_routed_experts"] = True
        super().__init__(config, spec, world, own)
        # vLLM 0.36 would destroy all process groups as it is collected, the trainer's among them.
        shutdown = getattr(self._llm.engine_core, "_finalizer", None)
        if shutdown:
            shutdown.detach()
        tensors = chain(self._model.parameters(), self._model.buffers())
        self._bytes = {
            "weights": sum(tensor.nbytes for tensor in tensors),
            "kv_cache": int(float(config.memory.kv_cache_gib) * GIB),
        }
        self._running: dict[str, _Running] = {}  # by name
        self._targets: dict[str, set[str]] = {}  # the parameters that each tensor goes to
        self._images = None
        if spec.tower:
            from megarl.engines.vllm_images import ImageInputs  # other models need none of its API

            self._images = ImageInputs(getattr(torch, config.model.dtype))

    def submit(self, request: Request) -> None:
        name = request_name(request.key)
        if self._images and request.images:
            ids = request.ids.tolist()
            prompt = self._images.prompt(ids, request.images, self._syncs, self._cache_salt)
        else:
            (prompt,) = self._llm.renderer.render_cmpl([self._prompt(request)])
        vllm_id = self._llm.add_request(name, prompt, _sampling_params(request))
        self._running[name] = _Running(
            request.key, vllm_id, self._records_routes and request.trains
        )

    def step(self) -> list[Output]:
        if not self._running:
            return []
        finished = []
        for result in self._llm.step():
            running = self._running[result.request_id]
            (completion,) = result.outputs
            for position, token in enumerate(completion.token_ids):
                running.ids.append(token)
                running.logprobs.append(completion.logprobs[position][token].logprob)
            if result.finished:
                finished.append(self._last_output(running, completion))
                del self._running[result.request_id]
        return finished

    def abort(self, keys: Collection[Key]) -> list[Output]:
        names = [request_name(key) for key in keys]
        outputs = [self._output_so_far(self._running.pop(name)) for name in names]
        self._llm.abort_request(names)
        return outputs

    def flush(self) -> list[Output]:
        return [self._output_so_far(running) for running in self._running.values()]

    def idle(self) -> bool:
        return not self._running

    def unmapped(self) -> int:
        """An estimate, since vLLM has no public count."""
        return sum(self._bytes[tag] for tag in self._asleep)

    def _prompt(self, request: Request) -> dict[str, Any]:
        """The request as vLLM's `TokensPrompt`."""
        prompt: dict[str, Any] = {"prompt_token_ids": request.ids.tolist()}
        if self._cache_salt:
            prompt["cache_salt"] = self._cache_salt
        return prompt

    def _last_output(self, running: _Running, completion: Any) -> Output:
        if completion.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a request for the reason '{completion.finish_reason}'.")
        routes = None
        if running.wants_routes:
            routes = self._of_expert_layers(completion.routed_experts[running.routes_taken :])
        return _take_output(running, completion.finish_reason, routes)

    def _output_so_far(self, running: _Running) -> Output:
        if not (running.wants_routes and running.ids):
            return _take_output(running, None, None)
        # The public API gives routes only when a request ends, and this one may never.
        state = self._llm.output_processor.request_states[running.vllm_id]
        chunks = state.routed_experts_chunks[running.chunks_taken :]
        routes = self._of_expert_layers(np.concatenate(chunks))
        running.chunks_taken += len(chunks)
        running.routes_taken += len(routes)
        return _take_output(running, None, routes)

    def _of_expert_layers(self, routes: np.ndarray) -> Routes:
        """vLLM's routes have an entry for each dense layer too."""
        assert self._spec.router
        dtype = route_dtype(self._spec.router.experts)
        return routes.take(self._spec.expert_layers, axis=1).astype(dtype, copy=False)

    def _load(self, bucket: dict[str, Tensor]) -> set[str]:
        """Loads new names one at a time, to learn where this vLLM keeps each."""
        if bucket.keys() <= self._targets.keys():
            super()._load(bucket)
        else:
            # A parameter can have several names, and the loader may report any of them.
            first_names = {parameter: name for name, parameter in self._model.named_parameters()}
            parameters = dict(self._model.named_parameters(remove_duplicate=False))
            for name, tensor in bucket.items():
                loaded = super()._load({name: tensor}) & parameters.keys()
                self._targets[name] = {first_names[parameters[target]] for target in loaded}
        return {target for name in bucket for target in self._targets[name]}

    @torch.no_grad()
    def _holds_dense(self, name: str, tensor: Tensor) -> bool:
        """Whether loading it would change nothing. That needs no knowledge of vLLM's layout."""
        parameters = [self._model.get_parameter(target) for target in self._targets[name]]
        copies = [parameter.clone() for parameter in parameters]
        self._load({name: tensor})
        unchanged = all(map(torch.equal, parameters, copies))
        for parameter, copy in zip(parameters, copies, strict=True):
            parameter.copy_(copy)
        return unchanged


def _sampling_params(request: Request) -> SamplingParams:
    sampling = request.sampling
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        # One of vLLM's model runners starts a seed's stream afresh with each request. A response
        # that goes on after a pause must not draw the same numbers again.
        seed=(request.seed + len(request.ids) * _SEED_STRIDE) % 2**63,
        stop_token_ids=list(sampling.stop_ids),
        ignore_eos=True,
        logprobs=0,  # of the sampled token alone
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _take_output(running: _Running, finish: Finish | None, routes: Routes | None) -> Output:
    output = Output(running.key, running.ids, running.logprobs, finish, routes)
    running.ids = []
    running.logprobs = []
    return output
