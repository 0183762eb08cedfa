"""The parts of a run, put together, and the hand-over of the GPU between them."""

import atexit
import gc
import random
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from math import prod

import numpy as np
import torch

from megarl.algorithms.schedules import Stages
from megarl.checkpoint.state import State, Stateful, collect, restore
from megarl.cluster.groups import ProcessGroups
from megarl.config.schema import Config, Stage
from megarl.config.teacher import HELD_OUT_KL
from megarl.data.sample import Sample
from megarl.data.summaries import summarise
from megarl.job import Job
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB
from megarl.memory.plan import Plan
from megarl.memory.report import overrides
from megarl.models import fp8
from megarl.models.backend import Backend
from megarl.models.table import shapes_in, tensor_shapes
from megarl.monitor.metrics import HELD_OUT_LOSS, Metrics, peak_tflops
from megarl.monitor.monitor import Monitor
from megarl.reshard.changes import Bucket, SentWeights, Shards
from megarl.reshard.dense_exchange import dense_buckets
from megarl.reshard.expert_source import ExpertSource
from megarl.reshard.stream import stream_weights
from megarl.rollout.manager import RolloutManager, Rollouts
from megarl.rollout.start import start_fleet, start_reward_model
from megarl.training.batch import Batch
from megarl.training.packer import Lag, Packer
from megarl.training.roles import Roles
from megarl.training.selection import trained


class Trainer:
    """A rank's models, engine and rollouts, and the phases of a step that involve several."""

    def __init__(
        self,
        job: Job,
        config: Config,
        backend: Backend,
        plan: Plan,
        groups: ProcessGroups,
        monitor: Monitor,
        before_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`config` is the job's, resolved. `before_change` is as for `Roles`."""
        self.job = job
        self.config = config
        self.monitor = monitor
        self.groups = groups
        self.world = groups.world
        self.stages = Stages(config.rollout.stages)
        self._plan = plan
        self._engine_version = -1  # the step whose weights the engines have
        self._sent = SentWeights(self._dense_buckets) if config.rollout.sync_changes else None
        self._show_planned_peaks()

        self.fleet = None
        self.engine = None
        self.reward_model = None
        if job.needs_engine:
            monitor.say(f"starting the {config.rollout.engine} engine")
            with monitor.phase("load"):
                self.fleet, self.engine = start_fleet(job, config, backend, self.world)
                self.reward_model = start_reward_model(job, config, backend, self.world)
        if self.engine:
            monitor.peaks.unmapped = self.engine.unmapped
        self.rollouts = RolloutManager(
            job, self.fleet, self.world, monitor, self._sync_again, self.reward_model
        )
        self._sleep()

        with monitor.phase("load"):
            self.roles = Roles(job, config, backend, groups, monitor, before_change)
        self._follow_plan()
        shapes = tensor_shapes(job.spec)
        if config.sends_adapters:
            shapes = shapes_in(self.roles.actor.network.table)
        parameters = sum(prod(shape) for shape in shapes.values())
        self._model_bytes = parameters * backend.dtype.itemsize
        self._introduce(backend)

        # What lives now lives for the whole run; vLLM's sleep would walk all of it every step.
        gc.collect()
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extension modules report leaks

    @property
    def _stateful(self) -> list[Stateful]:
        return [self.rollouts, self.stages, self.roles, self.monitor.alarm]

    def state(self) -> State:
        """All but the models. Learning rates and random numbers follow from the step."""
        return collect(self._stateful)

    def restore(self, saved: State) -> None:
        restore(self._stateful, saved)
        self._follow_plan()

    def start(self, step: int) -> None:
        """Ends the start-up, with the weights of this step in the engines."""
        self.sync_engine(step)
        self.world.barrier()
        self.world.pulse.starting = False

    def is_last(self, step: int) -> bool:
        return self.job.ends(step, self.rollouts.trained)

    def _validation_is_due(self, step: int) -> bool:
        if step == 0:
            return self.config.eval.before_training
        every = self.config.run.eval_every
        return self.is_last(step) or (every is not None and step % every == 0)

    def validate_if_due(self, step: int) -> Metrics | None:
        if not self._validation_is_due(step):
            return None
        metrics = {}
        if self.job.held_out:
            metrics[HELD_OUT_LOSS] = self._held_out_loss()
            self.monitor.add(metrics)
        if self.job.val:
            metrics |= self._validate_by_reward(step)
        return metrics or None

    def _validate_by_reward(self, step: int) -> Metrics:
        """A supervised run's engine rests but for this."""
        if self.config.algorithm.supervised:
            self._sync(step)
        validation = self.rollouts.validate(self.stages.now)
        self.monitor.add_validation(validation.held, validation.metrics)
        if self.config.algorithm.supervised:
            self._rest()
        if not self.roles.teachers:
            return validation.metrics
        return validation.metrics | self._held_out_kl(validation.held)

    def _held_out_kl(self, held: list[Sample]) -> Metrics:
        """The mean KL to the teacher over the tokens of the validation's responses."""
        held = [sample for sample in held if not sample.is_failed_episode]
        summaries = summarise(held, self.world)
        if not summaries:
            return {}
        borrows_gpus = not (self.config.algorithm.supervised or self.config.rollout.gpus)
        if borrows_gpus:
            self._rest()
        with self.monitor.phase("testing"):
            batch = self.packer(held, summaries, None)
            metrics = {HELD_OUT_KL: self.roles.summed_teacher_kl(batch) / int(batch.lengths.sum())}
        if borrows_gpus:
            self._sync_again()
        else:
            self.roles.actor.weights.park()
        self.monitor.add(metrics)
        return metrics

    def _held_out_loss(self) -> float:
        """The mean over all held-out trained tokens."""
        loss = 0.0
        tokens = 0
        with self.monitor.phase("testing", len(self.job.held_out)) as advance:
            for held in self.rollouts.held_out(advance):
                batch = self.packer(held, summarise(held, self.world), None)
                loss += self.roles.summed_loss(batch)
                tokens += int(batch.lengths.sum())
        return loss / tokens

    def _follow_plan(self) -> None:
        """Takes the plan's pack size and recomputation for the present length stage."""
        pack_tokens, recompute = self._plan.packings[self.stages.index]
        self.packer = Packer(
            self.job.spec,
            self.groups,
            self.config.algorithm,
            pack_tokens,
            self.stages.now.tokens,
            self.config.critic.prompts_per_update,
            teacher=self.config.teacher,
            alignment=fp8.ALIGNMENT if self.config.model.fp8 else 1,
        )
        for learner in self.roles.learners:
            learner.network.set_recompute(recompute)
            learner.recovery.limit = None
        self._show_planned_peaks()

    def _show_planned_peaks(self) -> None:
        phases = self._plan.gpu[self.stages.index]
        self.monitor.peaks.planned = {phase: total(parts) for phase, parts in phases.items()}

    def _sleep(self) -> None:
        if self.engine and self.config.memory.engine_sleep:
            with self.monitor.phase("sleep"):
                self.engine.sleep()

    def rest_engine(self) -> None:
        """Hands the GPU to the trainer. Offloaded weights arrive while the samples are packed."""
        if not self.config.algorithm.supervised:
            self._rest()
        with self.monitor.phase("offload"):
            self.roles.prefetch()

    def _rest(self) -> None:
        with self.monitor.phase("sleep") if self.config.rollout.max_staleness else nullcontext():
            self.rollouts.pause()
        if self.reward_model and not self.config.rollout.gpus:
            self.reward_model.park()
        self._sleep()

    def begin_stage(self, step: int) -> Stage:
        """Begins a step: returns its length stage, after the changes that a new one brings."""
        # Only users' own functions draw from these.
        seed = int(np.random.SeedSequence([self.config.run.seed, step]).generate_state(1)[0])
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)
        for stage in self.stages.begin(step):
            self._follow_plan()
            facts = [
                f"{stage.samples_per_prompt} samples of up to {stage.tokens} tokens",
                f"packs of {self.packer.budget}, recompute {self.roles.actor.network.recompute}",
                *self.roles.reset(stage),
            ]
            self.monitor.say(f"step {step} begins a stage: {'; '.join(facts)}")
        self.monitor.add({"response_length/limit": self.stages.now.tokens})
        return self.stages.now

    def pack(self, rollouts: Rollouts) -> Batch:
        """Deals the step's samples out to the ranks, in packs."""
        with self.monitor.phase("pack"):
            summaries = summarise(rollouts.held, self.world)
            chosen = trained(summaries, self.config.algorithm)
            advantages = self.roles.estimator.early(chosen)
            batch = self.packer(rollouts.held, chosen, advantages, self._lag())
        with self.monitor.phase("log"):
            self.monitor.add_batch(rollouts.held, summaries)
        if rollouts.unfiltered:  # the filter drops groups that are all cut: the very evidence
            self.stages.clipped.append(rollouts.unfiltered.cut_share)
        else:
            self.stages.clipped.append(float(summaries.is_cut.mean()))
        return batch

    def _lag(self) -> Lag | None:
        settings = self.config.rollout
        if not settings.max_staleness:
            return None
        return Lag(self._engine_version, settings.keep_kv_cache)

    def sync_engine(self, version: int) -> None:
        """Readies the engines for the next step, unless training is supervised."""
        if not self.config.algorithm.supervised:
            self._sync(version)

    def _sync(self, version: int) -> None:
        """Hands the GPU to the engine, in the order that needs the least memory."""
        if not self.fleet:
            return
        weights = self.roles.actor.weights
        self._engine_version = version
        with self.monitor.phase("sync_weights"):
            if "actor" in self.job.adapters:  # whose base can be read where it is parked
                weights.park()
            else:
                weights.fetch()
                weights.save()
            buckets, experts = self._outgoing_weights(version)
            self.rollouts.load_weights(buckets, version, experts)
        with self.monitor.phase("wake"):
            weights.park()
            self.monitor.peaks.note("sync_weights")
            if self.engine:
                self.engine.wake()
        self.monitor.add({"perf/sync_bytes": self._model_bytes})

    def _outgoing_weights(self, version: int) -> tuple[Iterable[Bucket], ExpertSource | None]:
        network = self.roles.actor.network
        size = self._bucket_bytes
        if self.config.sends_adapters:
            adapters = (network.parameters, network.spec, self.groups)
            return stream_weights(*adapters, size, table=network.table), None
        shards = network.model_shards()
        buckets = self._sent.offer(shards, version) if self._sent else self._dense_buckets(shards)
        experts = None
        if network.spec.router:
            experts = ExpertSource(shards, network.spec, self.groups, self.config.rollout, size)
        return buckets, experts

    @property
    def _bucket_bytes(self) -> int:
        return int(self.config.memory.bucket_mib * 2**20)

    def _dense_buckets(self, shards: Shards) -> Iterable[Bucket]:
        spec = self.roles.actor.network.spec
        return dense_buckets(shards, spec, self.groups, self.config.rollout, self._bucket_bytes)

    def record_paces(self) -> None:
        """Notes how long each replica computed since the last call, for finding stragglers."""
        paces = self.fleet.take_paces() if self.fleet else []
        paces.append(self.roles.actor.clock.take("trainer", self.groups.dp_rank, self.world.rank))
        self.monitor.add_paces(paces)

    def _sync_again(self) -> None:
        """For a replica that has started again, or engines that have lent their GPUs."""
        self.sync_engine(self._engine_version)

    def close(self) -> None:
        self.rollouts.close()
        if self.fleet:
            self.fleet.close()

    def _introduce(self, backend: Backend) -> None:
        """Says what the run has chosen."""
        config = self.config
        device = self.world.device
        layout = self.job.layout
        say = self.monitor.say
        attention = " and ".join(self.roles.actor.network.attention_kernels) or backend.attention
        say(
            f"back end {backend.name} ({backend.reason}), {config.model.dtype}; "
            f"attention: {attention}; optimizer: {self.roles.actor.describe()}"
        )
        if self.roles.actor.network.has_fused_mlp:
            say("the dense MLPs are fused, through QuACK")
        reference = "with" if "reference" in self.roles.by_name else "no"
        say(f"{self.world.size} {device.type} rank(s) as {layout}; {reference} reference model")
        say(config.algorithm.summary)
        for role, start in self.job.adapters.items():
            shapes = shapes_in(self.roles.by_name[role].network.table).values()
            say(
                f"the {role} trains {len(start.adapters)} adapters, with "
                f"{sum(map(prod, shapes)):,} parameters, on torch's linear layers"
            )
        if config.teacher.paths:
            say(config.teacher.summary)
        chosen = self._plan.memory_settings()
        chosen["tokens_per_microbatch"] = self.packer.budget
        chosen["recompute"] = self.roles.actor.network.recompute
        say(f"memory: {overrides(chosen)}")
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
