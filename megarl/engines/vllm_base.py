"""What megarl's two engines on vLLM share: the start, sleep and the weights."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from megarl.cluster.allocator import stop_expandable_segments
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Key
from megarl.engines import vllm_process
from megarl.engines.expert_names import expert_tensor
from megarl.engines.experts import EngineExperts
from megarl.engines.vllm_arguments import engine_arguments
from megarl.engines.vllm_experts import DOWN, GATE_UP, on_any_ranks, stacked_weights
from megarl.engines.vllm_fp8 import fp8_experts, fp8_matrices, fp8_parameters
from megarl.engines.vllm_latent import latent_norms
from megarl.engines.vllm_rope import without_rope
from megarl.errors import InputError, RunError
from megarl.models.families import family_named
from megarl.models.fp8 import check_fp8_card
from megarl.models.spec import ModelSpec
from megarl.reshard.canvas import check_loaded
from megarl.reshard.engine_cuts import engine_cuts
from megarl.reshard.expert_weights import ExpertUpdate, replica_shards

vllm_process.set_import_variables()

from vllm import EngineArgs, LLMEngine

# These would warn of the trainer's own kernels, and of the tokenizer that we leave out on purpose.
for _logger in ("vllm.utils.jit_monitor", "vllm.triton_utils.jit_monitor", "vllm.renderers.base"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
# Nor does vLLM's seeding of this process matter, since every step seeds it again.
logging.getLogger("vllm.engine.arg_utils").addFilter(
    lambda record: "global random seed" not in record.getMessage()
)


class VllmBase(ABC):
    """vLLM inside this process. Consecutive ranks form its tensor-parallel replicas."""

    _running: Mapping[str, object]  # the requests that vLLM is working on

    def __init__(
        self, config: Config, spec: ModelSpec, world: World, own_arguments: dict[str, Any]
    ) -> None:
        spec = spec.up_to(config.max_sequence_tokens)
        self._spec = spec
        self._world = world
        self._tp = config.rollout.tp
        if config.rollout.fp8:
            check_fp8_card("rollout.fp8", torch.cuda.get_device_capability(world.device))
        known = [argument.name for argument in fields(EngineArgs)]
        arguments = engine_arguments(config, spec, own_arguments, known)
        vllm_process.use_cache_of(world.device)
        stop_expandable_segments()
        with (
            vllm_process.keeping_config_class(spec.vllm_config()["model_type"]),
            _windows(spec),
            without_rope(spec.layers_without_rope),
            latent_norms(spec),
            on_any_ranks(spec),
        ):
            self._llm = LLMEngine.from_engine_args(EngineArgs(**arguments))
        # Some of `rollout.vllm` make vLLM choose this mode by itself.
        if str(self._llm.vllm_config.compilation_config.cudagraph_mode) == "FULL":
            raise InputError(
                "vLLM chose the graph mode FULL, whose log-probs are wrong. In "
                "rollout.vllm.compilation_config, set cudagraph_mode to FULL_DECODE_ONLY."
            )
        (self._model,) = self._llm.apply_model(lambda model: model)
        self._fp8 = None
        self._fp8_parameters: set[str] = set()
        if config.rollout.fp8:
            self._fp8 = fp8_matrices(self._model, spec, self._tp, world.rank % self._tp)
            self._fp8_parameters = fp8_parameters(self._model, spec)
        self._experts: EngineExperts | None = None
        if spec.router:
            self._shard = replica_shards(spec, config.rollout)[world.rank % self._tp]
            if config.rollout.fp8:
                self._experts = fp8_experts(self._model, spec, self._shard)
            else:
                self._experts = EngineExperts(stacked_weights(self._model, spec, self._shard))
        self._must_check_cuts = bool(engine_cuts(spec, config.rollout))
        self._asleep: set[str] = set()  # vLLM's tags for the memory that is freed
        self._syncs = 0
        self._cache_salt: str | None = None  # only requests with equal salts share prefixes

    def sleep(self) -> None:
        # vLLM asserts that the device's free memory grew, so nobody may allocate meanwhile.
        self._world.barrier()
        self._llm.sleep(level=2)  # this level discards the weights too
        self._world.barrier()
        self._asleep = {"weights", "kv_cache"}

    @torch.no_grad()
    def load_weights(
        self, buckets: Iterable[dict[str, Tensor]], experts: ExpertUpdate | None = None
    ) -> None:
        self._wake("weights")
        # Qwen3-VL adds these to every token. They are no buffers, so a sleep discards them.
        for deep_outputs in getattr(self._model, "deepstack_input_embeds", ()):
            deep_outputs.zero_()
        self._syncs += 1
        missing = {name for name, _ in self._model.named_parameters()}
        if self._experts:
            buckets = self._experts.load(buckets, experts)
            missing = {name for name in missing if not name.endswith((GATE_UP, DOWN))}
        if self._fp8:
            buckets = self._fp8.load(buckets)
            missing -= self._fp8_parameters
        for bucket in buckets:
            missing -= self._load(bucket)
        if self._spec.latent:
            missing -= self._derive_latent_weights()
        if missing:
            raise RunError(f"The weight sync left out {min(missing)}.")
        if self._must_check_cuts:
            check_loaded(self._model.named_parameters())
            self._must_check_cuts = False
        if self._running:  # their blocks must stay, and no later request may find them
            self._cache_salt = str(int(self._cache_salt or 0) + 1)
        elif not self._llm.reset_prefix_cache():
            raise RunError("vLLM kept its prefix cache: requests ran during a weight sync.")

    def wake(self) -> None:
        self._wake("kv_cache")

    def holds(self, name: str, tensor: Tensor) -> bool:
        named = expert_tensor(name)
        if named and self._experts:
            return self._experts.holds(named, tensor)
        if self._fp8 and name in self._fp8:
            return self._fp8.holds(name, tensor)
        return self._holds_dense(name, tensor)

    @abstractmethod
    def _holds_dense(self, name: str, tensor: Tensor) -> bool:
        """`holds`, for a tensor that belongs to no routed expert."""

    def _load(self, bucket: dict[str, Tensor]) -> set[str]:
        """Gives Hugging Face tensors to vLLM's loader. Returns the parameters that it wrote to."""
        family = family_named(self._spec.family)
        if self._spec.tower:
            bucket = {family.file_names(name)[0]: tensor for name, tensor in bucket.items()}
        # On all ranks of a replica but the first, vLLM zeroes the tensor that it is given for this.
        bucket = bucket | {k: t.clone() for k, t in bucket.items() if k.endswith(".down_proj_bias")}
        prefix = family.vllm_prefix
        return self._model.load_weights((prefix + name, tensor) for name, tensor in bucket.items())

    def _derive_latent_weights(self) -> set[str]:
        """Has vLLM make its two matrices of each kv_b_proj again, in place. Returns their names."""
        names = set()
        for name, module in self._model.named_modules():
            if hasattr(module, "W_UK_T"):
                module.process_weights_after_loading(module.W_UK_T.dtype)
                names |= {f"{name}.W_UK_T", f"{name}.W_UV"}
        return names

    def _wake(self, tag: str) -> None:
        if tag in self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            self._llm.wake_up([tag])
            self._asleep.remove(tag)


def request_name(key: Key) -> str:
    """What vLLM calls a request."""
    return f"{key.group}.{key.member}"


def _windows(spec: ModelSpec) -> AbstractContextManager[None]:
    """Only a model with sliding windows depends on vLLM's attention classes."""
    if not any(spec.windows):
        return nullcontext()
    from megarl.engines.vllm_windows import layer_windows

    return layer_windows(spec.windows)
