"""What a run asks of the machines, before any layout or memory setting is chosen."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megarl.algorithms.order import POLICY, Order, step_order
from megarl.builtin import tiny_model
from megarl.config.schema import Config, Stage
from megarl.memory import kv_cache
from megarl.models.folder import about_the_critic, find_config
from megarl.models.spec import ModelSpec, read_spec

ENGINE_SEQUENCES, ENGINE_TOKENS = 512, 8192  # vLLM's batch limits, unless rollout.vllm sets them
KV_BLOCK, BURST_TOKENS = 32, 64
KV_SPARE = BURST_TOKENS + 2 * KV_BLOCK  # a burst's lookahead, and vLLM's spare blocks
EMBEDDED_CACHE = 2 * 2**30  # the embedded engine's, unless one sequence needs more
VALIDATION_PROMPTS = 64  # a guess, for each engine replica: the plan reads no data


@dataclass(frozen=True, eq=False)
class Workload:
    config: Config
    spec: ModelSpec
    critic: ModelSpec | None = None
    train: bool = True  # False: an engine alone
    generate: bool = True  # False: no engine

    @cached_property
    def size(self) -> int:
        """Bytes in a weight or an activation."""
        return 4 if self.config.model.dtype == "float32" else 2

    @cached_property
    def stages(self) -> list[Stage]:
        return self.config.rollout.stages

    @cached_property
    def order(self) -> Order:
        return step_order(self.config)

    @cached_property
    def roles(self) -> dict[str, ModelSpec]:
        """Each model of the run, by its name."""
        specs = dict.fromkeys([POLICY, *self.order.frozen], self.spec)
        return specs | ({"critic": self.critic} if self.critic else {})

    @cached_property
    def engine_sequences(self) -> int:
        return self.config.rollout.vllm.get("max_num_seqs", ENGINE_SEQUENCES)

    @cached_property
    def engine_tokens(self) -> int:
        """The most that an engine reads in one step."""
        return self.config.rollout.vllm.get("max_num_batched_tokens", ENGINE_TOKENS)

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

    @cached_property
    def _engine_spec(self) -> ModelSpec:
        return self.spec.up_to(self._sequence_tokens)

    def samples(self, stage: Stage) -> int:
        each = 1 if self.config.algorithm.supervised else stage.samples_per_prompt or 1
        return self.config.rollout.prompts_per_step * each

    def in_flight(self, stage: Stage, prompts: int = 0) -> int:
        """The most unfinished samples. Dynamic sampling may draw other `prompts` at a time."""
        settings, step = self.config.rollout, self.samples(stage)
        if not self.staleness:
            return prompts * (stage.samples_per_prompt or 1) or step
        return min(max(settings.wanted_in_flight(stage), step), (self.staleness + 1) * step)

    def largest_update(self, stage: Stage) -> float:
        """Tokens in an update of either learner. Files may hold any number."""
        config, step = self.config, self.config.rollout.prompts_per_step
        actor = config.algorithm.prompts_per_update or step
        prompts = min(max(actor, bool(self.critic) * (config.critic.prompts_per_update or 0)), step)
        tokens = prompts * (stage.samples_per_prompt or 1) * self.longest(stage)
        return tokens if config.generates_samples else math.inf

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
        if config.algorithm.supervised:
            training = 1
        validation = VALIDATION_PROMPTS * config.eval.samples_per_prompt * bool(config.data.val)
        return min(math.ceil(max(training, validation)), self.engine_sequences)

    def longest(self, stage: Stage) -> int:
        return self.config.data.max_prompt_tokens + stage.tokens

    def kv_read(self, engine_tp: int, tokens: float) -> float:
        """Bytes of KV cache that attention reads after `tokens` tokens, on one GPU."""
        return kv_cache.kept(self.spec.caches(engine_tp), tokens) * self.size

    def kv_held(self, engine_tp: int, tokens: float, unread: float = 0) -> float:
        """Bytes of KV cache that `tokens` tokens take, with `unread` more in each window."""
        caches = self._engine_spec.caches(engine_tp)
        if self.embedded:
            return kv_cache.whole(caches, tokens) * self.size
        return kv_cache.kept(kv_cache.as_vllm_groups(caches), tokens, unread) * self.size

    def kv_decoding(self, engine_tp: int) -> float:
        """The most that a sequence takes while it is generated."""
        return self.kv_held(engine_tp, self._sequence_tokens + KV_SPARE, KV_SPARE)

    def kv_sequence(self, engine_tp: int) -> float:
        """The most that it ever takes. As it is prefilled, a window also holds a step's tokens."""
        unread = KV_SPARE + self.engine_tokens
        return self.kv_held(engine_tp, self._sequence_tokens + KV_SPARE, unread)


def read_workload(config: Config) -> Workload:
    """Reads nothing but config.json."""

    def spec(path: str, revision: str | None) -> ModelSpec:
        is_tiny = path == tiny_model.NAME
        folder: Path = tiny_model.tiny_model() if is_tiny else find_config(path, revision)
        return read_spec(folder, config.max_sequence_tokens)

    actor, critic = spec(config.model.path, config.model.revision), None
    if config.algorithm.has_critic:
        with about_the_critic():
            model = config.critic if config.critic.path else config.model
            critic = spec(str(model.path), model.revision).as_critic()
    generate = config.generates_samples or bool(config.data.val)
    return Workload(config, actor, critic, generate=generate)
