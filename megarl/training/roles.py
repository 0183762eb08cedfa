"""The actor, the reference and the critic, and their passes over a step's batch."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from megarl.algorithms import kl
from megarl.algorithms.schedules import learning_rate
from megarl.cluster.groups import Groups
from megarl.config.schema import Config, Stage
from megarl.job import Job
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.monitor.metrics import means
from megarl.monitor.monitor import Monitor
from megarl.training.actor import Actor
from megarl.training.batch import Batch, Update
from megarl.training.critic import Critic
from megarl.training.estimator import Estimator
from megarl.training.learner import Learner
from megarl.training.network import Network
from megarl.training.offload import Weights


class Roles:
    def __init__(
        self, job: Job, config: Config, backend: Backend, groups: Groups, monitor: Monitor
    ) -> None:
        """Loads the models. `config` is the job's, resolved."""
        self.config, self.monitor, self.world, self._steps = (
            config,
            monitor,
            groups.world,
            job.steps,
        )
        self.kl_coef, self.estimator = config.algorithm.kl.coef, Estimator(config.algorithm)
        self._reference_is_stale = self._optimizers_are_stale = self.reference_was_reset = False
        self.before_change: Callable[[], None] = lambda: None  # to what a checkpoint holds
        memory, device = config.memory, self.world.device
        if device.type == "cuda":
            # Packs differ in size, and fixed segments would fragment. vLLM's pools need those.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

        def build(spec: ModelSpec, files: dict[str, Path]) -> Network:
            return Network(spec, files, backend, groups, config.rollout.temperature, load=False)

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

    def reset(self, stage: Stage) -> list[str]:
        """What a new stage asks for, in words. It happens at the next pass that needs it."""
        facts = []
        if stage.reset_reference and self.reference:
            self._reference_is_stale = True  # both may be on the host now
            facts.append("the actor is the new reference")
        if stage.reset_optimizer:
            self._optimizers_are_stale = True  # until then, a signal can save the last step
            facts.append("the optimizer starts afresh")
        return facts

    def prefetch(self) -> None:
        """Starts to bring back the offloaded weights that the first passes need."""
        if not self.actor.reference:
            self.frozen.prefetch()
        self.actor.weights.prefetch()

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
            advantages, metrics = self.estimator(batch, self.kl_coef)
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
            self._learn(self.critic, batch.critic_updates * epochs, step, self._steps)
            with monitor.phase("offload"):
                self.critic.weights.park()
        if step > waits:
            if self.actor.reference:
                with monitor.phase("offload"):
                    self.frozen.fetch()
            self.actor.objective.kl_coef = self.kl_coef * algorithm.kl_in_loss
            self._learn(self.actor, updates * algorithm.epochs, step - waits, self._steps - waits)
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
