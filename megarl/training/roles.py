"""A run's models by name, and their passes over a step's batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megarl.algorithms import kl
from megarl.algorithms.order import POLICY, Pass, Training, step_order
from megarl.algorithms.schedules import learning_rate
from megarl.cluster.allocator import start_expandable_segments
from megarl.cluster.groups import ProcessGroups
from megarl.config.schema import Config, Stage
from megarl.config.teacher import TEACHER
from megarl.job import Job, ModelFiles
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights
from megarl.monitor.metrics import means
from megarl.monitor.monitor import Monitor
from megarl.training.actor import Actor
from megarl.training.adapted_network import AdaptedNetwork, Base
from megarl.training.batch import Batch
from megarl.training.critic import Critic
from megarl.training.estimator import Estimate, Estimator
from megarl.training.learner import Guards, Learner
from megarl.training.network import Network
from megarl.training.role import Role
from megarl.training.teachers import Teachers, graded_by, load_teacher


class Trained(NamedTuple):
    """The outcome of one role's updates in a step."""

    kl: float | None  # the mean for a token, if the loss has a KL term and an update counted


class Roles:
    """The actor and, where the algorithm has them, the reference, the critic and teachers."""

    def __init__(
        self,
        job: Job,
        config: Config,
        backend: Backend,
        groups: ProcessGroups,
        monitor: Monitor,
        before_change: Callable[[], None] = lambda: None,
    ) -> None:
        """Loads the models. `config` is the job's, resolved.

        `before_change` is called before every change that training makes to a tensor of `saved()`
        or to Adam's count of steps. Loading the models or a checkpoint doesn't call it.
        """
        self.estimator = Estimator(config.algorithm)
        self.kl_coef = config.algorithm.kl.coef
        self.by_name: dict[str, Role] = {}
        self._algorithm = config.algorithm
        self._order = step_order(config)
        self._monitor = monitor
        self._world = groups.world
        self._steps = job.steps
        self._before_change = before_change
        self._reference_is_stale = False
        self._optimizers_are_stale = False

        if groups.world.device.type == "cuda":
            start_expandable_segments()  # only now, because vLLM's pools need fixed ones

        def build(spec: ModelSpec, files: StoredWeights, is_policy: bool = False) -> Network:
            layers = backend if is_policy else replace(backend, fp8=False)
            network = Network(spec, files, layers, groups, config.rollout.temperature, load=False)
            if not config.model.train_tower:
                network.freeze_tower()
            return network

        def adapt(role: str, model: ModelFiles, base: Base | None = None) -> Network:
            """A model with this learner's adapters if it has any, on `base` or on its own."""
            if role not in job.adapters:
                return build(*model, is_policy=role == POLICY)
            base = base or Base(*model, backend, groups, config.rollout.temperature)
            return AdaptedNetwork(base, model.spec, job.adapters[role], config.run.seed)

        memory = config.memory
        guards = Guards(before_change, config.run.max_skipped_updates)
        policy = ModelFiles(job.spec, job.weights)
        network = adapt(POLICY, policy)
        base = network.base if isinstance(network, AdaptedNetwork) else None
        self.actor = Actor(network, config.algorithm, config.optimizer, memory, guards)
        self.by_name["actor"] = Role.trained(self.actor)
        if job.critic:
            network = adapt("critic", job.critic, None if config.critic.path else base)
            critic = Critic(network, config.critic, memory, guards)
            self.by_name["critic"] = Role.trained(critic)
            critic.weights.park()
        if config.algorithm.kl.coef:
            reference = adapt(POLICY, policy, base)
            reference.load()
            if reference.routes:  # what the trainer records comes too late for its pass
                reference.routes.replays = config.algorithm.replays_engine_routes
            self.by_name["reference"] = Role.frozen(reference, "reference" in memory.offloaded)
            self.by_name["reference"].weights.park()
            if config.algorithm.kl.estimator == "exact":
                self.actor.reference = reference

        self.teachers: Teachers | None = None
        for name, (spec, files) in zip(config.teacher.roles, job.teachers, strict=True):
            teacher = build(replace(spec, vocab=job.spec.vocab), files)
            load_teacher(teacher, spec.vocab)
            self.by_name[name] = Role.frozen(teacher, TEACHER in memory.offloaded)
            self.by_name[name].weights.park()
        if job.teachers:
            networks = {name: self.by_name[name].network for name in config.teacher.roles}
            self.teachers = Teachers(config.teacher, networks)
            self.actor.learn_from(self.teachers)

    @property
    def learners(self) -> list[Learner]:
        return [role.learner for role in self.by_name.values() if role.learner]

    def saved(self) -> dict[str, Role]:
        """The roles that a checkpoint holds now. `checkpoint.load` takes `by_name`."""
        return {name: role for name, role in self.by_name.items() if role.is_saved}

    def state(self) -> dict[str, Any]:
        """A copy of what resumes beside the tensors. Take it when a step's updates are done."""
        skipped = {learner.role: learner.skipped for learner in self.learners}
        return {"kl_coef": self.kl_coef, "skipped": skipped}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl_coef = state["kl_coef"]
        for learner in self.learners:
            learner.skipped = state["skipped"][learner.role]

    def reset(self, stage: Stage) -> list[str]:
        """Notes what a new stage resets, and returns that in words.

        It happens at the next pass that needs it. Until then the weights may be on the host, and
        a signal can still save the last step.
        """
        facts = []
        if stage.reset_reference and "reference" in self.by_name:
            self._reference_is_stale = True
            facts.append("the actor is the new reference")
        if stage.reset_optimizer:
            self._optimizers_are_stale = True
            facts.append("the optimizer starts afresh")
        return facts

    def prefetch(self) -> None:
        """Starts to bring back the offloaded weights that the first passes need."""
        for forward in self._order.frozen_passes[:1]:  # they take turns on the GPU
            self.by_name[forward.role].weights.prefetch()
        self.by_name[POLICY].weights.prefetch()

    def score(self, batch: Batch) -> None:
        """Runs the forward passes that the advantages or the losses need."""
        if self._reference_is_stale:
            self._replace_with_policy(self.by_name["reference"])
            self._reference_is_stale = False
        for forward in self._order.frozen_passes:
            self._run(forward, batch)
            with self._monitor.phase("offload"):
                self.by_name[forward.role].weights.park()
        with self._monitor.phase("offload"):
            for role in self.by_name.values():
                if not role.learner:
                    role.weights.park()
            for forward in self._order.trained_passes:
                self.by_name[forward.role].weights.prefetch()
        for forward in self._order.trained_passes:
            self._run(forward, batch)

    def estimate(self, batch: Batch) -> Estimate:
        """Gives the batch its advantages."""
        if not batch.summaries:
            return Estimate(np.empty(0), {})
        if not self._algorithm.has_advantages:
            return self.estimator(batch, self.kl_coef)
        with self._monitor.phase("adv"):
            estimate = self.estimator(batch, self.kl_coef)
            self._monitor.add(estimate.metrics)
            self._monitor.histogram("advantage", estimate.advantages)
        return estimate

    def update(self, batch: Batch, estimate: Estimate, step: int) -> None:
        """Trains each role in turn, and then adapts the KL's weight."""
        if not batch.summaries:
            self._skip_update(step)
            return
        if self._optimizers_are_stale:
            for learner in self.learners:
                learner.reset_optimizer()
            self._optimizers_are_stale = False
        self.actor.objective.kl_coef = self.kl_coef if self._algorithm.kl_in_loss else 0.0

        results = {}
        for training in self._order.trainings:
            if step > training.idle_steps:
                results[training.role] = self._train(training, batch, step)
        self._adapt_kl_coef(estimate, results.get(POLICY), responses=len(batch.lengths))

    def summed_loss(self, batch: Batch) -> float:
        """Minus the actor's log-probs, summed over the batch's trained tokens on all ranks."""
        policy = self.by_name[POLICY]
        packs = [pack for update in batch.updates for pack in update.packs]
        policy.weights.fetch()
        policy.network.score(packs, "current", lambda _: self._world.pulse.tick())
        own = 0.0
        if batch.groups.reports:  # each token counts once
            own = -sum(float(pack.columns["current"].sum(dtype="float64")) for pack in packs)
        return sum(self._world.gather(own))

    def summed_teacher_kl(self, batch: Batch) -> float:
        """The exact KL of the actor to its teachers, summed over the batch on all ranks."""
        assert self.teachers is not None
        policy = self.by_name[POLICY]
        policy.weights.fetch()
        packs = [pack for update in batch.updates for pack in update.packs]
        own = 0.0
        for name in self.teachers.networks:
            self.by_name[name].weights.fetch()
            windows = self.actor.windows(graded_by(name, packs))
            own += self.teachers.summed_kl(policy.network, windows)
            self.by_name[name].weights.park()
        return sum(self._world.gather(own if batch.groups.reports else 0.0))

    def _skip_update(self, step: int) -> None:
        """Leaves the weights where an update would have left them."""
        self._monitor.warn(f"step {step} trains on nothing: its responses are all left out")
        with self._monitor.phase("offload"):
            for name, role in self.by_name.items():
                if name != POLICY:
                    role.weights.park()

    def _replace_with_policy(self, role: Role) -> None:
        policy = self.by_name[POLICY]
        self._before_change()
        policy.weights.fetch()
        role.weights.fetch(to_change=True)
        role.network.copy_from(policy.network)
        role.replaced = True

    def _run(self, forward: Pass, batch: Batch) -> None:
        packs = [pack for update in batch.lacking(forward.column) for pack in update.packs]
        if forward.column == TEACHER:
            packs = graded_by(forward.role, packs)
        if not packs:
            return
        role = self.by_name[forward.role]
        with self._monitor.phase(forward.phase, len(packs)) as advance:
            role.weights.fetch()
            role.network.score(packs, forward.column, advance)

    def _train(self, training: Training, batch: Batch, step: int) -> Trained:
        monitor = self._monitor
        learner = self.by_name[training.role].learner
        assert learner is not None
        updates = learner.updates_in(batch) * training.epochs
        idle = training.idle_steps
        lr = learning_rate(learner.settings, step - idle, self._steps - idle)

        for name in training.beside:
            with monitor.phase("offload"):
                self.by_name[name].weights.fetch()
        packs = sum(len(update.packs) for update in updates)
        with monitor.phase(f"update_{training.role}", packs) as advance:
            records = [learner.update(update, lr, advance) for update in updates]
        for name in training.beside:
            self.by_name[name].weights.park()
        if training.role != POLICY:  # which stays, for the engines
            with monitor.phase("offload"):
                learner.weights.park()

        metrics = means(records)
        skipped_tag = f"{training.role}/skipped_updates"
        skipped = sum(record[skipped_tag] for record in records)
        monitor.add(metrics | {skipped_tag: skipped} | learner.work_metrics(updates))
        if skipped:
            monitor.warn(f"{skipped:g} {training.role} update(s) skipped: no finite gradient")
        monitor.count("memory/retries", sum(self._world.gather(learner.recovery.retries)))
        learner.recovery.retries = 0
        return Trained(kl=metrics.get(f"{training.role}/kl_per_token"))

    def _adapt_kl_coef(self, estimate: Estimate, policy: Trained | None, responses: int) -> None:
        """`policy` is None while the actor waits for the critic, and has no KL to steer by."""
        if self._algorithm.kl_in_reward:
            measured = estimate.kl
            tag = "actor/reward_kl_penalty_coeff"
        else:
            measured = policy.kl if policy else None
            tag = "actor/kl_coef"
        if measured is None:
            return
        self._monitor.add({tag: self.kl_coef})
        if policy:
            self.kl_coef = kl.adapt(self.kl_coef, measured, responses, self._algorithm.kl)
