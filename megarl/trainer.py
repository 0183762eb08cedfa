"""The parts of a run, put together, and the hand-over of the GPU between them."""

import atexit
import gc
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megarl.algorithms import kl
from megarl.algorithms.schedules import Stages, learning_rate
from megarl.cluster.groups import Groups
from megarl.config.schema import Config, Stage
from megarl.data.sample import Sample
from megarl.job import Job
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB
from megarl.memory.plan import Plan
from megarl.memory.report import overrides
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.models.table import tensor_shapes
from megarl.monitor.metrics import means, peak_tflops
from megarl.monitor.monitor import Monitor
from megarl.reshard.stream import stream_weights
from megarl.rollout.source import Source, summarise
from megarl.rollout.start import start_fleet
from megarl.training.actor import Actor
from megarl.training.batch import Batch, Update
from megarl.training.critic import Critic
from megarl.training.estimator import Estimator
from megarl.training.learner import Learner
from megarl.training.network import Network
from megarl.training.offload import Weights
from megarl.training.packer import Lag, Packer


class Trainer:
    def __init__(
        self,
        job: Job,
        config: Config,
        backend: Backend,
        plan: Plan,
        groups: Groups,
        monitor: Monitor,
    ) -> None:
        """`config` is the job's, resolved."""
        self.job, self.config, self.monitor = job, config, monitor
        self.groups, self.world, self._plan = groups, groups.world, plan
        self.stages, self.kl_coef = Stages(config.rollout.stages), config.algorithm.kl.coef
        self._estimator, self._reference_is_stale = Estimator(config.algorithm), False
        self._optimizers_are_stale = self.reference_was_reset = False
        self.before_change: Callable[[], None] = lambda: None  # to what a checkpoint holds
        self.fleet, self.engine, self._version = None, None, -1  # that the engines have
        monitor.peaks.planned = {phase: total(parts) for phase, parts in plan.gpu[0].items()}
        if job.val or not job.replay:
            monitor.say(f"starting the {config.rollout.engine} engine")
            with monitor.phase("load"):
                self.fleet, self.engine = start_fleet(config, job.spec, backend, self.world)
        if self.engine:
            monitor.peaks.unmapped = self.engine.unmapped
        self.source = Source(job, self.fleet, self.world, monitor)
        if self.fleet:  # for a replica that has started again
            self.source.scheduler.sync = lambda: self.sync_engine(self._version)
        self._sleep()
        with monitor.phase("load"):
            self._load(backend)
        self._follow_plan()
        self._model_bytes = (
            sum(map(prod, tensor_shapes(job.spec).values())) * backend.dtype.itemsize
        )
        self._introduce(backend)
        # What lives now lives for the whole run; vLLM's sleep would walk all of it every step.
        gc.collect()
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extension modules report leaks

    def _load(self, backend: Backend) -> None:
        job, config, memory, device = self.job, self.config, self.config.memory, self.world.device
        if device.type == "cuda":
            # Packs differ in size, and fixed segments would fragment. vLLM's pools need those.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

        def build(spec: ModelSpec, files: dict[str, Path]) -> Network:
            return Network(
                spec, files, backend, self.groups, config.rollout.temperature, load=False
            )

        self.actor = Actor(build(job.spec, job.weights), config.algorithm, config.optimizer, memory)
        self.critic = job.critic and Critic(build(*job.critic), config.critic, memory)
        if self.critic:
            self.critic.weights.park()
        self.reference = build(job.spec, job.weights) if config.algorithm.kl.coef else None
        if self.reference:
            self.reference.load()
        frozen = (p for _, p in self.reference.parameters) if self.reference else ()
        self.frozen = Weights(frozen, "reference" in memory.offloaded, device)
        self.frozen.park()
        if config.algorithm.kl.estimator == "exact":
            self.actor.reference = self.reference
        for learner in self.learners:
            learner.max_skipped = config.run.max_skipped_updates
            learner.before_step = lambda: self.before_change()

    @property
    def learners(self) -> list[Learner]:
        return [learner for learner in (self.actor, self.critic) if learner]

    def state(self) -> dict[str, Any]:
        """All but the models. Learning rates and random numbers follow from the step."""
        return {
            "prompts": self.source.state(),
            "stage": self.stages.index,
            "clipped": list(self.stages.clipped),
            "kl_coef": self.kl_coef,
            "skipped": {learner.role: learner.skipped for learner in self.learners},
            "healthy_gaps": list(self.monitor.alarm.healthy),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.source.restore(state["prompts"])
        self.stages.index = min(state["stage"], len(self.stages.stages) - 1)
        self.stages.clipped, self.kl_coef = state["clipped"], state["kl_coef"]
        for learner in self.learners:
            learner.skipped = state["skipped"][learner.role]
        self.monitor.alarm.healthy = state["healthy_gaps"]
        self._follow_plan()

    def is_last(self, step: int) -> bool:
        return self.job.ends(step, self.source.trained)

    def validate_if_due(self, step: int) -> None:
        every = self.config.run.eval_every
        due = self.is_last(step) or (every and step % every == 0)
        if self.job.val and (due if step else self.config.eval.before_training):
            self.source.validate(self.stages.now)

    def _follow_plan(self) -> None:
        """For the present length stage."""
        stage, prompts = self.stages.index, self.config.critic.prompts_per_update
        tokens, recompute = self._plan.packings[stage]
        sizes = (tokens, self.stages.now.tokens, prompts)
        self.packer = Packer(self.job.spec, self.groups, self.config.algorithm, *sizes)
        for learner in self.learners:
            learner.network.set_recompute(recompute)
            learner.recovery.limit = None
        self.monitor.peaks.planned = {p: total(parts) for p, parts in self._plan.gpu[stage].items()}

    def _sleep(self) -> None:
        if self.engine and self.config.memory.engine_sleep:
            with self.monitor.phase("sleep"):
                self.engine.sleep()

    def rest_engine(self) -> None:
        """Hands the GPU to the trainer. Offloaded weights arrive while the samples are packed."""
        with self.monitor.phase("sleep") if self.config.rollout.max_staleness else nullcontext():
            self.source.pause()
        self._sleep()
        with self.monitor.phase("offload"):
            if not self.actor.reference:
                self.frozen.prefetch()
            self.actor.weights.prefetch()

    def begin_stage(self, step: int) -> Stage:
        # Only users' own functions draw from these.
        seed = int(np.random.SeedSequence([self.config.run.seed, step]).generate_state(1)[0])
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)
        for stage in self.stages.begin(step):
            self._follow_plan()
            facts = [
                f"{stage.samples_per_prompt} samples of up to {stage.tokens} tokens",
                f"packs of {self.packer.budget}, recompute {self.actor.network.recompute}",
            ]
            if stage.reset_reference and self.reference:
                self._reference_is_stale = True  # both may be on the host now
                facts.append("the actor is the new reference")
            if stage.reset_optimizer:
                self._optimizers_are_stale = True  # until then, a signal can save the last step
                facts.append("the optimizer starts afresh")
            self.monitor.say(f"step {step} begins a stage: {'; '.join(facts)}")
        self.monitor.add({"response_length/limit": self.stages.now.tokens})
        return self.stages.now

    def pack(self, held: Sequence[Sample]) -> Batch:
        with self.monitor.phase("pack"):
            summaries = summarise(held, self.world)
            batch = self.packer(held, summaries, self._estimator.early(summaries), self._lag())
        with self.monitor.phase("log"):
            self.monitor.add_batch(held, summaries)
        # Dynamic sampling discards the groups that are all cut, which are the very evidence.
        kept = (metrics := self.monitor.metrics)["response_length/clip_ratio"]
        self.stages.clipped.append(metrics.get("train/unfiltered_clip_ratio", kept))
        return batch

    def _lag(self) -> Lag | None:
        settings = self.config.rollout
        return Lag(self._version, settings.keep_kv_cache) if settings.max_staleness else None

    def score(self, batch: Batch) -> None:
        """Runs only the passes that the advantages or the losses need."""
        if self.reference and self._reference_is_stale:
            self.before_change()
            self.actor.weights.fetch()
            self.frozen.fetch(to_change=True)
            self.reference.copy_from(self.actor.network)
            self._reference_is_stale, self.reference_was_reset = False, True
        if self.reference and not self.actor.reference:
            self._score("ref", self.reference, self.frozen, "reference", batch.updates)
        with self.monitor.phase("offload"):
            self.frozen.park()
            if self.critic:
                self.critic.weights.prefetch()
        later = [update for update in batch.updates if update.old == "trainer"]
        self._score("old_log_prob", self.actor.network, self.actor.weights, "old", later)
        if self.critic:
            self._score("values", self.critic.network, self.critic.weights, "values", batch.updates)

    def estimate(self, batch: Batch) -> None:
        with self.monitor.phase("adv"):
            advantages, metrics = self._estimator(batch, self.kl_coef)
            self.monitor.add(metrics)
            self.monitor.histogram("advantage", advantages)

    def update(self, batch: Batch, step: int) -> None:
        algorithm, monitor, updates = self.config.algorithm, self.monitor, batch.updates
        waits = self.config.critic.warmup_steps if self.critic else 0
        for learner in self.learners if self._optimizers_are_stale else ():
            learner.reset_optimizer()
        self._optimizers_are_stale = False
        if self.critic:
            epochs = self.config.critic.epochs or algorithm.epochs
            self._learn(self.critic, batch.critic_updates * epochs, step, self.job.steps)
            with monitor.phase("offload"):
                self.critic.weights.park()
        if step > waits:
            if self.actor.reference:
                with monitor.phase("offload"):
                    self.frozen.fetch()
            self.actor.objective.kl_coef = self.kl_coef * algorithm.kl_in_loss
            self._learn(
                self.actor, updates * algorithm.epochs, step - waits, self.job.steps - waits
            )
            self.frozen.park()
            passes = (4 if self.actor.reference else 3) * algorithm.epochs  # backward counts as two
            computed = sum(u.computed_tokens for u in updates) / batch.lengths.sum()
            tflop = passes * sum(update.flops for update in updates) / 1e12
            monitor.add({"training/updates": len(updates) * algorithm.epochs})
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
            records = [learner.update(update, lr, advance) for update in updates]
        tag = f"{learner.role}/skipped_updates"
        skipped = sum(record[tag] for record in records)
        self.monitor.add(means(records) | {tag: skipped})
        if skipped:
            self.monitor.warn(f"{skipped:g} {learner.role} update(s) skipped: no finite gradient")
        retries, learner.recovery.retries = learner.recovery.retries, 0
        self.monitor.count("memory/retries", sum(self.world.gather(retries)))

    def _score(
        self, phase: str, network: Network, weights: Weights, column: str, updates: Sequence[Update]
    ) -> None:
        if updates:
            with self.monitor.phase(phase, sum(len(u.packs) for u in updates)) as advance:
                weights.fetch()
                network.score([pack for u in updates for pack in u.packs], column, advance)

    def sync_engine(self, version: int) -> None:
        """Hands the GPU to the engine, in the order that needs the least memory."""
        if not self.fleet:
            return
        network, weights = self.actor.network, self.actor.weights
        frozen, self._version = self._version >= 0 and not self.config.rollout.sync_weights, version
        if frozen:
            self.source.load_weights(None, version)
            return weights.park()
        with self.monitor.phase("sync_weights"):
            weights.fetch()
            weights.save()
            size = int(self.config.memory.bucket_mib * 2**20)
            buckets = stream_weights(network.parameters, network.spec, self.groups, size)
            self.source.load_weights(buckets, version)
        with self.monitor.phase("wake"):
            weights.park()
            self.monitor.peaks.note("sync_weights")
            if self.engine:
                self.engine.wake()
        self.monitor.add({"perf/sync_bytes": self._model_bytes})

    def close(self) -> None:
        self.source.close()
        if self.fleet:
            self.fleet.close()

    def _introduce(self, backend: Backend) -> None:
        job, config, say, device = self.job, self.config, self.monitor.say, self.world.device
        say(
            f"back end {backend.name} ({backend.reason}), {config.model.dtype}; "
            f"attention: {backend.attention}; optimizer: {self.actor.describe()}"
        )
        reference = "with" if self.reference else "no"
        say(f"{self.world.size} {device.type} rank(s) as {job.layout}; {reference} reference model")
        say(config.algorithm.summary)
        chosen = self._plan.memory_settings() | {"tokens_per_microbatch": self.packer.budget}
        say(f"memory: {overrides(chosen | {'recompute': self.actor.network.recompute})}")
        if device.type == "cuda":
            phase, parts = self._plan.peak
            say(
                f"planned peak: {total(parts) / GIB:.1f} of {self.world.gpu_bytes / GIB:.1f} GiB "
                f"on a GPU ({phase}), {total(self._plan.host) / GIB:.1f} GiB on a host"
            )
        if config.algorithm.old_logprobs == "engine":
            say("old log-probs are the engine's, which is approximate (algorithm.old_logprobs)")
        if device.type == "cuda" and not peak_tflops(device):
            say("this GPU's peak rate is unknown: perf/tflops/actor is logged, but no MFU")
