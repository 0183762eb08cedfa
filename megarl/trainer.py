"""The parts of a run, put together, and the hand-over of the GPU between them."""

import atexit
import gc
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from megarl.algorithms import kl
from megarl.algorithms.schedules import Stages, learning_rate
from megarl.cluster.groups import Groups
from megarl.config.schema import Config, Stage
from megarl.data.sample import Sample
from megarl.job import Job
from megarl.models.backend import Backend
from megarl.models.table import tensor_shapes
from megarl.monitor.metrics import means, peak_tflops
from megarl.monitor.monitor import Monitor
from megarl.reshard.stream import stream_weights
from megarl.rollout.source import Source, summarise
from megarl.rollout.start import start_engine
from megarl.training.actor import Actor
from megarl.training.batch import Batch, Update
from megarl.training.critic import Critic
from megarl.training.estimator import Estimator
from megarl.training.learner import Learner
from megarl.training.network import Network
from megarl.training.packer import Packer


class Trainer:
    def __init__(
        self, job: Job, config: Config, backend: Backend, groups: Groups, monitor: Monitor
    ) -> None:
        """`config` is the job's, resolved."""
        self.job, self.config, self.monitor = job, config, monitor
        self.groups, self.world, memory = groups, groups.world, config.memory
        self.engine = None
        if job.val or not job.replay:
            monitor.say(f"starting the {config.rollout.engine} engine")
            self.engine = start_engine(config, job.spec, backend, self.world)
        self.source = Source(job, self.engine, self.world, monitor)
        self._engine_has_weights = False
        self.rest_engine()

        algorithm, shared = config.algorithm, (backend, groups, config.rollout.temperature)
        recompute = memory.recompute == "full"
        network = Network(job.spec, job.weights, *shared, recompute)
        self.reference = Network(job.spec, job.weights, *shared) if algorithm.kl.coef else None
        self.actor = Actor(network, algorithm, config.optimizer, self.reference)
        self.critic = None
        if job.critic:
            arguments = (*job.critic, *shared)
            self.critic = Critic(Network(*arguments, recompute), config.critic)
        self.stages, self.kl_coef = Stages(config.rollout.stages), algorithm.kl.coef
        self._estimator = Estimator(algorithm)
        budget, critic_prompts = int(memory.tokens_per_microbatch), config.critic.prompts_per_update
        self.packer = Packer(job.spec, groups, algorithm, budget, critic_prompts=critic_prompts)
        self._model_bytes = (
            sum(map(prod, tensor_shapes(job.spec).values())) * backend.dtype.itemsize
        )
        self._introduce(backend)
        # What lives now lives for the whole run; vLLM's sleep would walk all of it every step.
        gc.collect()
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extension modules report leaks

    def rest_engine(self) -> None:
        if self.engine and self.config.memory.engine_sleep:
            with self.monitor.phase("sleep"):
                unmapped = self.engine.sleep()
            self.monitor.peaks.unmapped = unmapped

    def begin_stage(self, step: int) -> Stage:
        for stage in self.stages.begin(step):
            resets = []
            if stage.reset_reference and self.reference:
                self.reference.copy_from(self.actor.network)
                resets.append("; the actor is the new reference")
            if stage.reset_optimizer:
                for learner in filter(None, (self.actor, self.critic)):
                    learner.reset_optimizer()
                resets.append("; the optimizer starts afresh")
            sizes = f"{stage.samples_per_prompt} samples of up to {stage.tokens} tokens"
            self.monitor.say(f"step {step} begins a stage: {sizes}{''.join(resets)}")
        self.monitor.add({"response_length/limit": self.stages.now.tokens})
        return self.stages.now

    def pack(self, held: Sequence[Sample]) -> Batch:
        with self.monitor.phase("pack"):
            summaries = summarise(held, self.world)
            packer = replace(self.packer, response_limit=self.stages.now.tokens)
            batch = packer(held, summaries, self._estimator.early(summaries))
        with self.monitor.phase("log"):
            self.monitor.add_batch(held, summaries)
        self.stages.clipped.append(self.monitor.metrics["response_length/clip_ratio"])
        return batch

    def score(self, batch: Batch) -> None:
        """Runs only the passes that the advantages or the losses need."""
        if self.reference and not self.actor.reference:
            self._score("ref", self.reference, "reference", batch.updates)
        later = [update for update in batch.updates if update.old == "trainer"]
        self._score("old_log_prob", self.actor.network, "old", later)
        if self.critic:
            self._score("values", self.critic.network, "values", batch.updates)

    def estimate(self, batch: Batch) -> None:
        with self.monitor.phase("adv"):
            advantages, metrics = self._estimator(batch, self.kl_coef)
            self.monitor.add(metrics)
            self.monitor.histogram("advantage", advantages)

    def update(self, batch: Batch, step: int) -> None:
        algorithm, monitor, updates = self.config.algorithm, self.monitor, batch.updates
        waits = self.config.critic.warmup_steps if self.critic else 0
        if self.critic:
            epochs = self.config.critic.epochs or algorithm.epochs
            self._learn(self.critic, batch.critic_updates * epochs, step, self.job.steps)
        if step > waits:
            self.actor.objective.kl_coef = self.kl_coef * algorithm.kl_in_loss
            self._learn(
                self.actor, updates * algorithm.epochs, step - waits, self.job.steps - waits
            )
            passes = (4 if self.actor.reference else 3) * algorithm.epochs  # backward counts as two
            computed = sum(u.computed_tokens for u in updates) / batch.lengths.sum()
            tflop = passes * sum(update.flops for update in updates) / 1e12
            monitor.add({"perf/update_tflop": tflop, "perf/skipped_token_ratio": 1 - computed})
        measure, weight = ("actor/kl_per_token", "actor/kl_coef")
        if algorithm.kl_in_reward:
            measure, weight = ("actor/reward_kl_penalty", "actor/reward_kl_penalty_coeff")
        if (found := monitor.metrics.get(measure)) is not None:
            monitor.add({weight: self.kl_coef})
            if step > waits:  # a waiting actor has no KL to steer by
                self.kl_coef = kl.adapt(self.kl_coef, found, len(batch.lengths), algorithm.kl)

    def _learn(self, learner: Learner, updates: Sequence[Update], step: int, steps: int) -> None:
        lr, packs = learning_rate(learner.settings, step, steps), sum(len(u.packs) for u in updates)
        with self.monitor.phase(f"update_{learner.role}", packs) as advance:
            self.monitor.add(means(learner.update(update, lr, advance) for update in updates))

    def _score(self, phase: str, network: Network, column: str, updates: Sequence[Update]) -> None:
        if updates:
            with self.monitor.phase(phase, sum(len(u.packs) for u in updates)) as advance:
                network.score([pack for u in updates for pack in u.packs], column, advance)

    def sync_engine(self) -> None:
        if not self.engine or (self._engine_has_weights and not self.config.rollout.sync_weights):
            return
        network, size = self.actor.network, int(self.config.memory.bucket_mib * 2**20)
        with self.monitor.phase("sync_weights"):
            buckets = stream_weights(network.parameters, network.spec, self.groups, size)
            self.engine.load_weights(buckets)
            self.engine.wake()
            self.monitor.peaks.unmapped = 0
        self._engine_has_weights = True
        self.monitor.add({"perf/sync_bytes": self._model_bytes})

    def _introduce(self, backend: Backend) -> None:
        job, config, say, device = self.job, self.config, self.monitor.say, self.world.device
        say(
            f"back end {backend.name} ({backend.reason}), {config.model.dtype}; "
            f"attention: {backend.attention}; optimizer: {self.actor.describe()}"
        )
        reference = "with" if self.reference else "no"
        say(f"{self.world.size} {device.type} rank(s) as {job.layout}; {reference} reference model")
        algorithm, critic = config.algorithm, "with" if self.critic else "no"
        say(
            f"advantage {algorithm.advantage_name}, loss {algorithm.loss_name}, "
            f"{algorithm.loss_aggregation}; {critic} critic"
        )
        say("memory: " + ", ".join(f"{k}={v}" for k, v in config.memory if v != "auto"))
        if config.algorithm.old_logprobs == "engine":
            say("old log-probs are the engine's, which is approximate (algorithm.old_logprobs)")
        if device.type == "cuda" and not peak_tflops(device):
            say("this GPU's peak rate is unknown: perf/tflops/actor is logged, but no MFU")
