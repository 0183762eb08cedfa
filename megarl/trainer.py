"""The parts of a run, put together, and the hand-over of the GPU between them."""

import atexit
import gc
from collections.abc import Sequence
from math import prod

from megarl.cluster.groups import Groups
from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.job import Job
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.models.table import tensor_shapes
from megarl.monitor.metrics import means, peak_tflops
from megarl.monitor.monitor import Monitor
from megarl.reshard.stream import stream_weights
from megarl.rollout.engine import Engine
from megarl.rollout.source import Source
from megarl.training.actor import Actor
from megarl.training.batch import Packer, Update
from megarl.training.network import Network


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
            self.engine = _start_engine(config, job.spec, backend, self.world)
        self.source = Source(job, self.engine, self.world, monitor)
        self._engine_has_weights = False
        self.rest_engine()

        arguments = (job.spec, job.weights, backend, groups, config.rollout.temperature)
        network = Network(*arguments, recompute=memory.recompute == "full")
        self.reference = Network(*arguments) if config.algorithm.kl.coef else None
        self.actor = Actor(network, config.algorithm, config.optimizer, self.reference)
        self.pack = Packer(job.spec, groups, config.algorithm, int(memory.tokens_per_microbatch))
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

    def score(self, updates: Sequence[Update]) -> None:
        """Gives the packs the reference's and the old log-probs, where their loss needs them."""
        if self.reference and not self.actor.reference:
            self._score("ref", self.reference, "reference", updates)
        later = [update for update in updates if update.old == "trainer"]
        self._score("old_log_prob", self.actor.network, "old", later)

    def update(self, updates: Sequence[Update], lr: float) -> None:
        with self.monitor.phase("update_actor", sum(len(u.packs) for u in updates)) as advance:
            self.monitor.add(means(self.actor.update(update, lr, advance) for update in updates))
        passes = 4 if self.actor.reference else 3  # backward counts as two
        computed = sum(u.computed_tokens for u in updates) / sum(u.response_tokens for u in updates)
        tflop = passes * sum(update.flops for update in updates) / 1e12
        self.monitor.add({"perf/update_tflop": tflop, "perf/skipped_token_ratio": 1 - computed})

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
        say("memory: " + ", ".join(f"{k}={v}" for k, v in config.memory if v != "auto"))
        if config.algorithm.old_logprobs == "engine":
            say("old log-probs are the engine's, which is approximate (algorithm.old_logprobs)")
        if device.type == "cuda" and not peak_tflops(device):
            say("this GPU's peak rate is unknown: perf/tflops/actor is logged, but no MFU")


def _start_engine(config: Config, spec: ModelSpec, backend: Backend, world: World) -> Engine:
    """The engine has no real weights until its first `load_weights`."""
    if config.rollout.engine == "vllm":
        from megarl.rollout.vllm_engine import VllmEngine

        return VllmEngine(config, spec, world)
    from megarl.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(spec, backend.dtype, world.device)
