"""A job with every memory setting decided: what the byte counts and the cost model take."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.config.schema import Config, Stage
from megarl.memory.hardware import Hardware
from megarl.models.spec import ModelSpec

ENGINE_SEQUENCES, ENGINE_TOKENS = 512, 8192  # vLLM's batch limits, unless rollout.vllm sets them
KV_BLOCK, BURST_TOKENS = 32, 64
EMBEDDED_CACHE = 2 * 2**30  # the embedded engine's, unless one sequence needs more
VALIDATION_PROMPTS = 64  # a guess, for each engine replica: the plan reads no data


@dataclass(frozen=True, eq=False)
class Workload:
    config: Config
    spec: ModelSpec
    critic: ModelSpec | None = None
    train: bool = True  # False: an engine alone
    generate: bool = True  # False: a replay without validation

    @cached_property
    def size(self) -> int:
        """Bytes in a weight or an activation."""
        return 4 if self.config.model.dtype == "float32" else 2

    @cached_property
    def stages(self) -> list[Stage]:
        return self.config.rollout.stages

    @cached_property
    def reference(self) -> bool:
        return self.config.algorithm.kl.coef > 0

    @cached_property
    def exact_kl(self) -> bool:
        return self.reference and self.config.algorithm.kl.estimator == "exact"

    @cached_property
    def engine_sequences(self) -> int:
        return self.config.rollout.vllm.get("max_num_seqs", ENGINE_SEQUENCES)

    @cached_property
    def embedded(self) -> bool:
        """That engine has the whole model on every rank."""
        return self.config.rollout.engine == "embedded"

    @cached_property
    def staleness(self) -> int:
        settings = self.config.rollout
        return settings.max_staleness if self.train and not settings.replay else 0

    @cached_property
    def updates(self) -> int:
        """Of the actor, in one epoch of a step."""
        prompts = self.config.rollout.prompts_per_step
        return math.ceil(prompts / (self.config.algorithm.prompts_per_update or prompts))

    @cached_property
    def _sequence_tokens(self) -> int:
        return self.config.max_sequence_tokens

    def samples(self, stage: Stage) -> int:
        return self.config.rollout.prompts_per_step * (stage.samples_per_prompt or 1)

    def in_flight(self, stage: Stage, prompts: int = 0) -> int:
        """The most unfinished samples. Dynamic sampling may draw other `prompts` at a time."""
        settings, step = self.config.rollout, self.samples(stage)
        if not self.staleness:
            return prompts * (stage.samples_per_prompt or 1) or step
        wanted = settings.samples_in_flight or 2 * step
        return min(max(wanted, step), (self.staleness + 1) * step)

    def largest_update(self, stage: Stage) -> float:
        """Tokens in an update of either learner. A replay's files may hold any number."""
        config, step = self.config, self.config.rollout.prompts_per_step
        actor = config.algorithm.prompts_per_update or step
        prompts = min(max(actor, bool(self.critic) * (config.critic.prompts_per_update or 0)), step)
        tokens = prompts * (stage.samples_per_prompt or 1) * self.longest(stage)
        return math.inf if config.rollout.replay else tokens

    def at_once(self, replicas: int) -> int:
        """The most requests that one engine replica is given, in training or in validation."""
        config = self.config
        if not self.train:
            return self.engine_sequences
        filtering = config.algorithm.dynamic_sampling
        prompts = (
            filtering.metric and filtering.prompts_per_round
        ) or config.rollout.prompts_per_step
        training = max(self.in_flight(stage, prompts) for stage in self.stages) / replicas
        validation = VALIDATION_PROMPTS * config.eval.samples_per_prompt * bool(config.data.val)
        return min(math.ceil(max(training, validation)), self.engine_sequences)

    def longest(self, stage: Stage) -> int:
        return self.config.data.max_prompt_tokens + stage.tokens

    def kv_token(self, engine_tp: int) -> int:
        """Bytes of KV cache for one token, on one GPU."""
        spec = self.spec
        return 2 * spec.layers * max(spec.kv_heads // engine_tp, 1) * spec.head_dim * self.size

    def kv_sequence(self, engine_tp: int) -> int:
        """For the longest sequence, with a burst's lookahead and vLLM's spare blocks."""
        spare = BURST_TOKENS + 2 * KV_BLOCK
        return self.kv_token(engine_tp) * (self._sequence_tokens + spare)


class Packing(NamedTuple):
    """The settings that may differ from stage to stage."""

    tokens: int
    recompute: str


class Setup(NamedTuple):
    """The settings that hold for a whole run."""

    work: Workload
    hardware: Hardware
    layout: Layout
    offload: frozenset[str]
    host_step: bool
    sleep: bool
    kv_bytes: float

    @property
    def split(self) -> bool:
        """Whether engines generate on GPUs of their own."""
        return bool(self.layout.engine_gpus) and self.work.train and self.work.generate

    @property
    def engines_beside(self) -> int:
        """The engines' GPUs that are on the first trainer's node."""
        spare = self.hardware.per_node - self.hardware.local
        return min(self.layout.engine_gpus, spare) * self.split

    @property
    def room(self) -> float:
        """The bytes of a GPU that it may fill."""
        return self.hardware.gpu_bytes * self.work.config.memory.gpu_fraction
