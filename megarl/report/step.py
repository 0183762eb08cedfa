"""The mean steady step: where the trainer's time went, and how busy the rest was."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megarl.monitor.timeline import FULL_REPLICA
from megarl.report.run import Column, Run

TRAINING = ("update_actor", "update_critic", "ref", "teacher", "old_log_prob", "values")
HANDOVER = ("sync_weights", "wake", "sleep", "offload")
_TOOL_SECONDS = "tools/seconds/"


@dataclass(frozen=True)
class Step:
    """The mean of a run's steady steps. Every float but a share is in seconds."""

    first: int  # the steps that the mean is over
    last: int
    count: int
    warm: bool  # whether any of them came after the warm-up
    split: bool  # whether the engines have GPUs of their own
    total: float  # without validation
    engine_wait: float
    reward_wait: float
    training: float
    handover: float
    actor: float  # this and the next are parts of `training`
    old_logprobs: float
    saving: float
    engine_busy: float
    tail: float  # what the engines would save if they were always full
    reward_load: float  # the work of each reward worker
    queued: float  # the time with no reward worker free
    queued_wait: float  # the same, while the trainer waited for rewards alone
    workers: int
    tool_share: float = 0.0  # of the time of the episodes that a step waits for
    slowest_tool: str = ""

    @property
    def other(self) -> float:
        """The trainer's work beside training and the hand-over: packing, logs and saves."""
        return max(self.trainer_busy - self.training - self.handover, 0)

    @property
    def overhead(self) -> float:
        return self.handover + self.other

    @property
    def trainer_busy(self) -> float:
        return self.total - self.engine_wait - self.reward_wait

    @property
    def engine_work(self) -> float:
        """The time that generation would take if the engines were always full."""
        busy = min(self.engine_busy, self.total - self.handover) if self.split else self.engine_wait
        return max(busy - self.tail, 0)

    def parts(self) -> dict[str, float]:
        """The trainer's time by cause."""
        return {
            "waiting for engines": self.engine_wait,
            "waiting for rewards": self.reward_wait,
            "training": self.training,
            "hand-over": self.handover,
            "other": self.other,
        }


class EngineTimes(NamedTuple):
    """The seconds of each step that the trainer spends on the engines."""

    wait: Column
    handover: Column


def engine_times(run: Run) -> EngineTimes:
    """The trainer's wait for the engines at each step, and its hand-over.

    A replica that is generating takes weights only at the end of its round. What a sync takes
    beyond the run's quickest is therefore a wait for engines.
    """
    handover = run.seconds(*HANDOVER)
    if not run.config.generates_samples:  # its `gen` only reads files
        return EngineTimes(np.zeros_like(handover), handover)
    wait = run.seconds("gen")
    if run.config.rollout.gpus and run.config.rollout.max_staleness:
        sync = run.seconds("sync_weights")
        delay = sync - sync.min()
        return EngineTimes(wait + delay, handover - delay)
    return EngineTimes(wait, handover)


def saved_by_doubling(run: Run, step: Step) -> float:
    """The engines' seconds that twice the replicas would save.

    On a GPU, a token step has a fixed cost, about that of a full replica's samples.
    """
    rollout = run.config.rollout
    records = [record for record in run.detailed if not record.validates]
    steady_records = [record for record in records if step.first <= record.step <= step.last]
    busy_intervals = [
        (seconds, running)
        for record in steady_records or records
        for seconds, running, _, _ in record.flow
        if seconds and running
    ]
    if not rollout.engine.startswith("vllm") or not busy_intervals:
        return step.engine_work / 2
    replicas = max((rollout.gpus or run.launch.ranks) // rollout.tp, 1)
    fixed_cost = FULL_REPLICA * replicas  # in samples
    busy = sum(seconds for seconds, _ in busy_intervals)
    divisible = sum(
        seconds * running / (running + fixed_cost) for seconds, running in busy_intervals
    )
    return min(divisible / busy * (step.engine_work + step.tail), step.engine_work) / 2


def mean_step(run: Run) -> Step:
    steady = run.steady()
    steps = run.steps[steady]
    rollout = run.config.rollout

    def seconds(*phases: str) -> float:
        return float(run.seconds(*phases)[steady].mean())

    def perf(name: str) -> float:
        return float(run.column(f"perf/{name}")[steady].mean())

    times = engine_times(run)
    workers = max(round(perf("reward_workers")), 1)
    load = perf("reward_work_s") / workers
    return Step(
        first=int(steps[0]),
        last=int(steps[-1]),
        count=len(steps),
        warm=bool((run.with_current_settings() & run.warmed_up()).any()),
        split=bool(rollout.gpus and not rollout.replay),
        total=max(seconds("step") - seconds("testing"), 1e-9),
        engine_wait=float(times.wait[steady].mean()),
        reward_wait=seconds("reward"),
        training=seconds(*TRAINING),
        handover=float(times.handover[steady].mean()),
        actor=seconds("update_actor"),
        old_logprobs=seconds("old_log_prob"),
        saving=seconds("save_checkpoint"),
        engine_busy=perf("engine_busy_s"),
        tail=perf("engine_tail_s"),
        reward_load=load,
        # Colocated ranks don't see the queue drain while they train.
        queued=min(perf("reward_queued_s"), load),
        queued_wait=perf("reward_queued_wait_s"),
        workers=workers,
        tool_share=_tool_share(run),
        slowest_tool=_slowest_tool(run),
    )


def _tool_share(run: Run) -> float:
    """A synchronous step waits for its slowest episode, and an asynchronous one for the mean."""
    form = "agent_loop/{}/mean" if run.config.rollout.max_staleness else "agent_loop/slowest/{}"
    steady = run.steady()
    tools = run.seconds(form.format("tool_calls"))[steady].sum()
    generation = run.seconds(form.format("generate_sequences"))[steady].sum()
    return float(tools / max(tools + generation, 1e-9))


def _slowest_tool(run: Run) -> str:
    tags = [tag for tag in run.curves if tag.startswith(_TOOL_SECONDS)]
    slowest = max(tags, key=lambda tag: run.column(tag)[run.steady()].sum(), default="")
    return slowest.removeprefix(_TOOL_SECONDS)
