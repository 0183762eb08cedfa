"""What a run asks of the machines, before any layout or memory setting is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from megarl.algorithms.order import POLICY, Order, step_order
from megarl.builtin import tiny_model
from megarl.cluster.layout import Layout
from megarl.config.schema import Config, Stage
from megarl.memory import kv_cache
from megarl.memory.adapters import AdapterSizes
from megarl.memory.parameters import Shard, parameters, shard
from megarl.models.adapters import Adapters, trained_layers
from megarl.models.classifier import BATCH_TOKENS, Classifier, classifier_size
from megarl.models.folder import about, about_the_critic, find_config
from megarl.models.fp8 import check_fp8_model, check_fp8_widths
from megarl.models.peft_folder import Start, starting_adapters
from megarl.models.spec import ModelSpec, read_spec

# vLLM's batch limits, unless rollout.vllm sets them.
ENGINE_SEQUENCES = 512
ENGINE_TOKENS = 8192
KV_BLOCK = 32  # tokens in a block of the KV cache
BURST_TOKENS = 64  # the most that the engine decodes in one burst
EPISODE_BURST_TOKENS = 32  # each turn waits for a burst to end, and wastes the rest of its last one
TAIL_TOKENS = 4  # the end of a burst, during which the host prepares the next
KV_SPARE = BURST_TOKENS + TAIL_TOKENS + 2 * KV_BLOCK  # the lookahead, and vLLM's spare blocks
EMBEDDED_CACHE = 2 * 2**30  # the embedded engine's, unless one sequence needs more
VALIDATION_PROMPTS = 64  # a guess, for each engine replica: the plan reads no data


@dataclass(frozen=True, eq=False)
class Workload:
    """A run's config and models, with the sizes that follow from them alone."""

    config: Config
    spec: ModelSpec
    critic: ModelSpec | None = None
    train: bool = True  # False: an engine alone
    generate: bool = True  # False: no engine
    teachers: tuple[ModelSpec, ...] = ()
    reward_model: Classifier | None = None
    starts: Mapping[str, Start] | None = None  # the learners' adapters. None: as the config says

    @cached_property
    def size(self) -> int:
        """Bytes in a weight or an activation."""
        return 4 if self.config.model.dtype == "float32" else 2

    @cached_property
    def route_bytes(self) -> int:
        """Bytes in one token's routes."""
        router = self.spec.router
        if router is None:
            return 0
        id_bytes = 1 if router.experts <= 256 else 2
        return len(self.spec.expert_layers) * router.top_k * id_bytes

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
        if self.critic:
            specs["critic"] = self.critic
        for name, teacher in zip(self.config.teacher.roles, self.teachers, strict=False):
            specs[name] = replace(teacher, vocab=self.spec.vocab)  # as it is loaded
        return specs

    @cached_property
    def reward_weights(self) -> float:
        """Bytes of the reward model, which a rank that scores holds whole."""
        return self.size * self.reward_model.parameters if self.reward_model else 0

    @cached_property
    def reward_activations(self) -> float:
        """Bytes of its largest pass."""
        tokens = max(BATCH_TOKENS, self._sequence_tokens)
        return self.size * tokens * self.reward_model.widest if self.reward_model else 0

    @cached_property
    def _learners_adapters(self) -> dict[str, Adapters]:
        starts = (
            starting_adapters(self.config, self.spec, self.critic)
            if self.starts is None
            else self.starts
        )
        return {role: start.adapters for role, start in starts.items() if role in self.roles}

    @cached_property
    def adapted_layers(self) -> dict[str, set[int]]:
        """The layers in which an adapter trains, for each learner that has adapters."""
        if not self.train:
            return {}
        freezes = self.config.algorithm.freeze_router
        return {
            role: trained_layers(adapters, freezes and role == POLICY)
            for role, adapters in self._learners_adapters.items()
        }

    @cached_property
    def adapters(self) -> dict[str, AdapterSizes]:
        """Of the roles that have any."""
        sizes = {
            role: AdapterSizes.of(self.roles[role], adapters)
            for role, adapters in self._learners_adapters.items()
        }
        if POLICY in sizes and "reference" in self.roles:
            sizes["reference"] = sizes[POLICY]
        return sizes

    def borrows(self, role: str) -> bool:
        """Whether this role is adapters on the actor's base."""
        has_own_model = role == POLICY or (role == "critic" and self.config.critic.path)
        return not has_own_model and {POLICY, role} <= self.adapters.keys()

    def own_parameters(self, role: str, layout: Layout, stage: int = 0) -> float:
        """A role's weights on one rank, which it can offload. Adapters aren't among them."""
        return 0 if self.borrows(role) else parameters(self.roles[role], layout, stage)

    def learned(self, role: str, layout: Layout, stage: int = 0) -> Shard:
        """A role's adapters on one rank, or else its parameters there but a frozen tower's."""
        if role in self.adapters:
            return self.adapters[role].shard(self.roles[role], layout, stage)
        spec = self.roles[role]
        return shard(spec if self.config.model.train_tower else spec.blind, layout, stage)

    @cached_property
    def frozen_towers(self) -> float:
        """Their parameters in the learners, which keep a float32 copy on the host to save it."""
        if self.config.model.train_tower or not self.train:
            return 0
        whole = [self.roles[name] for name in self.order.learners if name not in self.adapters]
        return sum(spec.tower.parameters for spec in whole if spec.tower)

    @cached_property
    def engine_sequences(self) -> int:
        return self.config.rollout.vllm.get("max_num_seqs", ENGINE_SEQUENCES)

    @cached_property
    def engine_tokens(self) -> int:
        """The most tokens that an engine reads in one step."""
        return self.config.rollout.vllm.get("max_num_batched_tokens", ENGINE_TOKENS)

    @cached_property
    def embedded(self) -> bool:
        """Whether the engine is the embedded one, which has the whole model on every rank."""
        return self.config.rollout.engine == "embedded"

    def engine_bytes(self, parameters: float) -> float:
        """The bytes in an engine of so many parameters, with the embedding and the head."""
        if not self.config.rollout.fp8 or self.embedded:
            return parameters * self.size
        tables = self.spec.vocab * self.spec.hidden * (1 if self.spec.tied else 2)
        return tables * self.size + (parameters - tables)

    @cached_property
    def staleness(self) -> int:
        settings = self.config.rollout
        return settings.max_staleness if self.train and not settings.replay else 0

    @cached_property
    def updates(self) -> int:
        """The actor's updates in one epoch of a step."""
        prompts = self.config.rollout.prompts_per_step
        return math.ceil(prompts / (self.config.algorithm.prompts_per_update or prompts))

    @cached_property
    def _sequence_tokens(self) -> int:
        return self.config.max_sequence_tokens

    @cached_property
    def _engine_spec(self) -> ModelSpec:
        return self.spec.up_to(self._sequence_tokens)

    def samples(self, stage: Stage) -> int:
        """The samples in a step."""
        prompts = self.config.rollout.prompts_per_step
        if self.config.algorithm.supervised:
            return prompts
        return prompts * (stage.samples_per_prompt or 1)

    def in_flight(self, stage: Stage, prompts: int = 0) -> int:
        """The most unfinished samples. Dynamic sampling may draw other `prompts` at a time."""
        per_step = self.samples(stage)
        if self.staleness:
            wanted = max(self.config.rollout.wanted_in_flight(stage), per_step)
            return min(wanted, (self.staleness + 1) * per_step)
        if prompts:
            return prompts * (stage.samples_per_prompt or 1)
        return per_step

    def largest_update(self, stage: Stage) -> float:
        """The most tokens in an update of either learner."""
        config = self.config
        if not config.generates_samples:  # files may hold any number
            return math.inf
        per_step = config.rollout.prompts_per_step
        prompts = config.algorithm.prompts_per_update or per_step
        if self.critic:
            prompts = max(prompts, config.critic.prompts_per_update or 0)
        return min(prompts, per_step) * (stage.samples_per_prompt or 1) * self.longest(stage)

    def at_once(self, replicas: int) -> int:
        """The most requests that one engine replica is given, in training or in validation."""
        config = self.config
        if not self.train:
            return self.engine_sequences
        filtering = config.algorithm.dynamic_sampling
        prompts = config.rollout.prompts_per_step
        if filtering.metric and filtering.prompts_per_round:
            prompts = filtering.prompts_per_round
        training = max(self.in_flight(stage, prompts) for stage in self.stages) / replicas
        if config.algorithm.supervised:
            training = 1
        validation = VALIDATION_PROMPTS * config.eval.samples_per_prompt if config.data.val else 0
        return min(math.ceil(max(training, validation)), self.engine_sequences)

    def longest(self, stage: Stage) -> int:
        """The most tokens in a sample, with its prompt."""
        return self.config.data.max_prompt_tokens + stage.tokens

    def kv_read(self, engine_tp: int, tokens: float) -> float:
        """Bytes of KV cache that attention reads after `tokens` tokens, on one GPU."""
        return kv_cache.kept(self.spec.caches(engine_tp), tokens) * self.size

    def kv_held(self, engine_tp: int, tokens: float, unread: float = 0) -> float:
        """Bytes of KV cache that `tokens` tokens take, with `unread` more in each window."""
        caches = self._engine_spec.caches(engine_tp)
        if self.embedded:
            return kv_cache.whole(caches, tokens) * self.size
        return kv_cache.kept(kv_cache.as_vllm_groups(caches, KV_BLOCK), tokens, unread) * self.size

    def kv_decoding(self, engine_tp: int) -> float:
        """The most KV cache that a sequence takes while it is generated."""
        return self.kv_held(engine_tp, self._sequence_tokens + KV_SPARE, KV_SPARE)

    def kv_sequence(self, engine_tp: int) -> float:
        """The most KV cache that a sequence ever takes.

        As it is prefilled, a window also holds the tokens of one engine step.
        """
        unread = KV_SPARE + self.engine_tokens
        return self.kv_held(engine_tp, self._sequence_tokens + KV_SPARE, unread)


def read_workload(config: Config) -> Workload:
    """The workload of a config. Of the models it reads only config.json."""

    def spec(path: str, revision: str | None) -> ModelSpec:
        is_tiny = path in tiny_model.CONFIGS
        folder: Path = tiny_model.tiny_model(path) if is_tiny else find_config(path, revision)
        return read_spec(folder, config.max_sequence_tokens)

    actor = spec(config.model.path, config.model.revision)
    check_fp8_model(config, actor)
    if config.rollout.fp8 and config.rollout.engine != "embedded":
        check_fp8_widths("rollout.fp8", actor, "rollout.tp", config.rollout.tp)
    critic = None
    if config.algorithm.has_critic:
        with about_the_critic():
            model = config.critic if config.critic.path else config.model
            critic = spec(str(model.path), model.revision).as_critic()
    teachers = []
    for path in config.teacher.paths:
        with about(config.teacher.key_of(path)):
            teachers.append(spec(*config.teacher.model_of(path)))
    generate = config.generates_samples or bool(config.data.val)
    reward_model = None
    if config.reward.model.path and generate:
        reward_model = classifier_size(config.reward.model)
    return Workload(config, actor, critic, True, generate, tuple(teachers), reward_model)
