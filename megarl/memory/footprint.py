"""The bytes that a run takes on a GPU, by phase and part. tools/bench_memory.py checks them."""

import math
from functools import lru_cache
from typing import NamedTuple

from megarl.algorithms.order import POLICY, Training
from megarl.cluster.layout import Layout
from megarl.config.schema import Stage
from megarl.kernels.chunks import chunk_rows
from megarl.memory.activations import stage_activations
from megarl.memory.hardware import GIB
from megarl.memory.nccl import engine_nccl, trainer_nccl
from megarl.memory.parameters import fullest_stages, parameters, shard
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import Workload
from megarl.models.blocks.block import PassSettings
from megarl.models.spec import ModelSpec

Parts = dict[str, float]  # bytes by the name of the part
PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "head",
    "KV cache",
    "buffers",
    "overhead",
)
GRADIENT_BYTES = 4  # for each parameter, in float32
MASTER_BYTES = 4
MOMENT_BYTES = 8  # Adam's two
ADAM_BYTES = MASTER_BYTES + MOMENT_BYTES
LOGIT_BYTES = 4  # in an engine
ADAM_CHUNK = 2**24  # parameters that an offloaded optimizer moves at a time
ADAM_SLOTS = 3  # such chunks under way: one arriving, one stepping, one leaving

# Fitted on an H100. All the rest is counted.
CONTEXT = 0.75 * GIB  # CUDA's context, the libraries' code and their kernels' stacks
ENGINE_CONTEXT = 0.33 * GIB  # what vLLM adds, which stays while it sleeps
GRAPHS = 0.22 * GIB  # its CUDA graphs, which stay too
WORKSPACES = 0.1 * GIB  # of cuBLAS, cuDNN and Transformer Engine
QUANTISING = 0.1 * GIB  # a chunk of weights in float32, on its way to FP8
ENGINE_BUFFERS = 0.45 * GIB  # beside its weights


class _Work(NamedTuple):
    """The bytes that a pass takes at one moment, beside the weights."""

    activations: float
    head: float


_IDLE = _Work(0, 0)


class _Peaks(NamedTuple):
    forward: _Work  # of a pass without gradients
    training: _Work  # of one with its backward pass


def total(parts: Parts) -> float:
    return sum(parts.values())


@lru_cache(maxsize=4096)
def _passes(
    spec: ModelSpec,
    layout: Layout,
    stage: int,
    packing: Packing,
    size: int,
    longest: int,
    merged: float,
) -> _Peaks:
    """The peaks of a pipeline stage's passes over full packs. `size` is the bytes in a number.

    `merged` is the most weights that are merged with their adapters at a moment, or 0 without.
    """
    pp = layout.pp
    last = stage == pp - 1
    rank_tokens = packing.tokens / layout.cp
    unit = size * rank_tokens  # bytes for one number of each token
    settings = PassSettings(layout, longest, float32=size == 4)
    layers = stage_activations(spec, stage, settings, packing.recompute)
    stream = settings.stream(spec.hidden)
    gathered = 2 * spec.hidden if layout.sequence_parallel else 0

    # Earlier stages hold several packs at once.
    packs = pp - stage if layout.vpp == 1 else pp + (pp - 1 - 2 * stage) / layout.vpp
    held = unit * layers.kept * packs
    backward = unit * (layers.backward_peak + 2 * stream + gathered)
    moments = [_Work(held + backward + size * (merged or layers.weight_gradient), 0)]
    vocab = math.ceil(spec.vocab / layout.tp)
    chunk = 0.0
    if last and spec.values:
        moments.append(_Work(held + unit * 2 * stream, unit * 4 * spec.hidden))
    elif last:
        chunk = min(chunk_rows(vocab, True, layout.cp), rank_tokens) * vocab * size
        moments.append(_Work(held + unit * 2 * stream, unit * 3 * spec.hidden + 1.07 * chunk))
    forward = _Work(
        unit * (layers.forward_peak + 5 * stream + gathered) + size * merged, 0.07 * chunk
    )
    if stage == 0 and spec.tower:  # one rank's image may fill a pack
        seeing = size * packing.tokens * spec.tower.block_peak
        moments.append(_Work(held * (1 - 1 / packs) + seeing, 0))
        forward = max(forward, _Work(seeing, 0), key=sum)
    return _Peaks(forward, max(moments, key=sum))


def gpu_phases(setup: Setup, stage: Stage, packing: Packing) -> dict[str, Parts]:
    """The fullest rank's parts in each phase that the run has. `engine` is a split run's."""
    longest = setup.work.longest(stage)
    tokens = min(max(packing.tokens, longest), setup.work.largest_update(stage))
    packing = packing._replace(tokens=int(tokens))
    pp_stages = fullest_stages(setup.work.spec, setup.layout)
    ranks = [_Rank(setup, pp_stage, packing, longest).phases() for pp_stage in pp_stages]
    phases = {phase: max((rank[phase] for rank in ranks), key=total) for phase in ranks[0]}
    if setup.split:
        phases["engine"] = engine_gpu(setup)
    return phases


def engine_gpu(setup: Setup) -> Parts:
    """The parts of an engine that has a GPU to itself, as it takes in weights or generates."""
    work = setup.work
    tp = setup.layout.engine_tp
    prefill, logits = _generating(work, tp)
    starting = _Work(prefill, _starting_logits(work))
    active = max(starting, _Work(0, logits), key=sum)
    buckets = 2 * _largest_bucket(work)  # one arrives while the last is loaded
    buckets += _quantising(work, setup.layout)
    return dict.fromkeys(PARTS, 0.0) | {
        "weights": _engine_weights(work, tp),
        "activations": active.activations,
        "head": active.head,
        "KV cache": setup.kv_bytes,
        "buffers": WORKSPACES + ENGINE_BUFFERS + buckets + _expert_workspace(work, setup.layout),
        "overhead": CONTEXT + _engine_context(work) + engine_nccl(setup),
    }


def _engine_weights(work: Workload, tp: int) -> float:
    return work.engine_bytes(parameters(work.spec)) / (1 if work.embedded else tp)


def _quantising(work: Workload, layout: Layout) -> float:
    """What a sync needs for FP8. One matrix of a layer's experts collects from each stage."""
    if not work.config.rollout.fp8:
        return 0
    spec = work.spec
    matrix = spec.router.experts * spec.expert_ffn * spec.hidden if spec.router else 0
    return QUANTISING + layout.pp * matrix * work.size / layout.engine_tp


def _engine_context(work: Workload) -> float:
    if work.config.rollout.vllm.get("enforce_eager"):
        return ENGINE_CONTEXT
    return ENGINE_CONTEXT + GRAPHS


def _expert_workspace(work: Workload, layout: Layout) -> float:
    """vLLM's two buffers for the rows of its experts. They stay while it sleeps."""
    spec = work.spec
    if spec.router is None or work.embedded:
        return 0
    width = spec.expert_ffn if layout.engine_ep else spec.expert_ffn / layout.engine_tp
    row = max(width, spec.hidden) + max(2 * width, spec.hidden)
    return work.engine_tokens * spec.router.top_k * row * work.size


def _largest_bucket(work: Workload) -> float:
    """The most bytes of weights that travel at once. The embedding is never cut."""
    embedding = work.spec.vocab * work.spec.hidden * work.size
    return max(work.config.memory.bucket_mib * 2**20, embedding)


def _starting_logits(work: Workload) -> float:
    """The logits of the largest batch, which an engine tries as it starts."""
    return LOGIT_BYTES * work.spec.vocab * work.engine_sequences


def _generating(work: Workload, tp: int) -> _Work:
    """An engine's largest prefill, and the logits that follow it."""
    spec = work.spec
    config = work.config
    sampling = config.eval if config.data.val else config.rollout
    if config.rollout.truncated or sampling.top_p < 1 or sampling.top_k:
        copies = 8  # to sort the logits
    elif config.rollout.engine == "vllm_portable":
        copies = 4  # vLLM's sampler adds log-probs, probabilities and noise
    elif tp > 1:
        copies = 2  # to gather them
    else:
        copies = 1
    rows = work.engine_sequences if config.data.val else work.at_once(1)
    settings = PassSettings(Layout(tp, tp=tp))
    # Experts work in buffers of their own.
    blocks = [block for block in spec.block_counts if not block.expert_parameters]
    widest = max(block.activations(settings).forward_peak for block in blocks)
    prefill = work.engine_tokens * work.size * (widest + 4 * spec.hidden)
    if spec.tower:  # it runs first, on as many tokens
        prefill = max(prefill, work.engine_tokens * work.size * spec.tower.block_peak)
    return _Work(prefill, LOGIT_BYTES * spec.vocab * rows * copies)


class _Rank:
    """One trainer's GPU, on a given stage of the pipeline."""

    def __init__(self, setup: Setup, pp_stage: int, packing: Packing, longest: int) -> None:
        work = setup.work
        layout = setup.layout
        self._setup = setup
        self._work = work
        self._pp_stage = pp_stage
        self._packing = packing
        self._longest = longest

        self._parameters = {
            name: work.own_parameters(name, layout, pp_stage) if work.train else 0
            for name in work.roles
        }
        self._learners = {
            name: sum(work.learned(name, layout, pp_stage)) if work.train else 0
            for name in work.order.learners
        }
        self._learned = sum(self._learners.values())
        adapted = work.adapters if work.train else ()
        self._adapters = sum(sum(work.learned(name, layout, pp_stage)) for name in adapted)
        self._has_masters = work.size < MASTER_BYTES  # float32 weights are their own masters
        self._optimizer = 0.0
        if work.train and "optimizer" not in setup.offload:
            each = ADAM_BYTES if self._has_masters else MOMENT_BYTES
            for name in work.order.learners:
                self._optimizer += each * work.learned(name, layout, pp_stage).optimized(layout)

        self._has_engine = work.generate and not setup.split
        self._overhead = CONTEXT + trainer_nccl(setup)
        self._workspaces = WORKSPACES
        self._engine_weights = 0.0
        self._generating = _IDLE
        if self._has_engine:
            self._overhead += _engine_context(work)
            self._workspaces += _expert_workspace(work, layout)
            self._engine_weights = _engine_weights(work, layout.engine_tp)
            self._generating = _generating(work, layout.engine_tp)

    def phases(self) -> dict[str, Parts]:
        """Its parts in each phase, in the order in which the phases come."""
        work = self._work
        phases = {}
        if work.generate:
            prefill, logits = self._generating
            busiest = max(_Work(prefill, 0), _Work(0, logits), key=sum)  # one follows the other
            phases["generate"] = self._parts("engine", "cache", active=busiest)
        if not work.train:
            return {"load": phases["generate"], **phases}

        for forward in work.order.frozen_passes:
            active = self._peaks(forward.role).forward
            parts = self._parts(POLICY, forward.role, active=active)
            name = forward.role.partition("_")[0]  # all teachers share a phase
            phases[name] = max(parts, phases.get(name, parts), key=total)
        for training in work.order.trainings:
            name = "update" if training.role == POLICY else training.role
            phases[name] = self._training(training)
        # A save begins once the engine is ready again, and reads the optimizer where it lies.
        if work.generate:
            phases["reshard"] = self._resharding()
            phases["checkpoint"] = self._parts("engine", "cache")
        else:
            phases["checkpoint"] = self._parts(POLICY)
        return {"load": self._loading(), **phases}

    def _parts(self, *needed: str, learner: str = "", active: _Work = _IDLE) -> Parts:
        """The parts while these roles, the `engine` or its `cache` are needed on the GPU.

        What isn't needed is there too, unless it is offloaded or asleep.
        """
        setup = self._setup
        present = sum(
            count
            for name, count in self._parameters.items()
            if name in needed or name not in setup.offload
        )
        with_gradients = self._learned
        if "gradients" in setup.offload:
            with_gradients = self._learners.get(learner, 0)
        parts = {
            "weights": self._work.size * (present + self._adapters),
            "gradients": GRADIENT_BYTES * with_gradients,
            "optimizer": self._optimizer,
            "activations": active.activations,
            "head": active.head,
            "KV cache": 0,
            "buffers": self._workspaces,
            "overhead": self._overhead,
        }
        # An offloaded optimizer's chunks pass through once the activations are gone.
        if learner and "optimizer" in setup.offload and not setup.host_step:
            chunks = ADAM_BYTES * ADAM_CHUNK * ADAM_SLOTS
            if chunks > sum(active):
                parts |= {"optimizer": chunks, "activations": 0, "head": 0}
        if self._has_engine and ("engine" in needed or not setup.sleep):
            parts["weights"] += self._engine_weights
            parts["buffers"] += ENGINE_BUFFERS
        if self._has_engine and ("cache" in needed or not setup.sleep):
            parts["KV cache"] = setup.kv_bytes
        if "cache" in needed or not setup.parks_reward_model:
            parts["weights"] += self._work.reward_weights
        if "cache" in needed or setup.split:
            parts["activations"] += self._work.reward_activations
        return parts

    def _peaks(self, role: str) -> _Peaks:
        work = self._work
        layout = self._setup.layout
        return _passes(
            work.roles[role],
            layout,
            self._pp_stage,
            self._packing,
            work.size,
            self._longest,
            self._merged(role),
        )

    def _merged(self, role: str) -> float:
        adapters = self._work.adapters.get(role)
        return adapters.merged(self._setup.layout) if adapters else 0

    def _training(self, training: Training) -> Parts:
        layout = self._setup.layout
        role = training.role
        beside = [self._peaks(name).forward for name in training.beside]  # a teacher may be wide
        active = max([self._peaks(role).training, *beside], key=sum)
        parts = self._parts(POLICY, role, *training.beside, learner=role, active=active)
        tower = self._work.roles[role].tower
        if tower and self._work.config.model.train_tower and self._pp_stage == 0:
            parts["activations"] += layout.pp * self._packing.tokens * tower.kept * self._work.size
        if self._work.config.model.fp8 and role == POLICY and self._packing.recompute != "full":
            # Each pack that waits for its backward pass keeps the matrices in FP8.
            packs = layout.pp - self._pp_stage
            parts["buffers"] += packs * shard(self._work.spec, layout, self._pp_stage).dense
        window = 1 if layout.pp == 1 else 8 * layout.pp  # the packs that a reference runs ahead
        rows = window * self._packing.tokens / layout.cp
        widest = max((self._work.roles[name].hidden for name in training.beside), default=0)
        parts["head"] += rows * widest * self._work.size
        return parts

    def _resharding(self) -> Parts:
        """Two buckets are under way. Both may be a whole table, unless the tables are tied."""
        work = self._work
        first = _largest_bucket(work)
        second = work.config.memory.bucket_mib * 2**20 if work.spec.tied else first
        parts = self._parts(POLICY, "engine")
        merging = 2 * self._merged(POLICY)
        if merging and POLICY in self._setup.offload:  # the base comes from the host, bit by bit
            parts = self._parts("engine")
            merging = 1.5 * merging + work.spec.vocab * work.spec.hidden / self._setup.layout.tp
        parts["buffers"] += first + second + work.size * merging
        if self._has_engine:
            parts["buffers"] += _quantising(work, self._setup.layout)
        return parts

    def _loading(self) -> Parts:
        """The fullest moment of the start.

        A new learner's gradients are freed until its first update, which also brings the moments.
        """
        work = self._work
        masters = self._optimizer / 3 if self._has_masters else 0
        last = work.order.learners[0]  # they load in the reverse of the order in which they train
        resident = [name for name in work.order.frozen if name not in self._setup.offload]

        last_learner = self._parts(POLICY, last)
        last_learner["gradients"] = GRADIENT_BYTES * self._learners[last]
        last_learner["optimizer"] = masters * (1 - self._learners[last] / self._learned)
        last_learner["weights"] -= work.size * sum(self._parameters[name] for name in resident)
        # An offloaded one leaves before the next is loaded.
        with_each = [self._parts(POLICY, name) for name in (POLICY, *work.order.frozen)]
        all_loaded = max(with_each, key=total)
        all_loaded |= {"gradients": 0, "optimizer": masters}
        moments = [last_learner, all_loaded]
        if self._has_engine:  # which starts first, and tries its largest batch
            starting = _Work(self._generating.activations, _starting_logits(work))
            engine_alone = self._parts("engine", "cache", active=starting)
            weights = self._engine_weights + work.reward_weights
            engine_alone |= {"weights": weights, "gradients": 0, "optimizer": 0}
            moments.append(engine_alone)
        return max(moments, key=total)
