"""The mean steady step, in seconds: the trainer's time by cause, and how busy the rest was."""

from dataclasses import dataclass

from megarl.monitor.timeline import FULL_REPLICA
from megarl.report.run import Column, Run

TRAINING = ("update_actor", "update_critic", "ref", "old_log_prob", "values")
HANDOVER = ("sync_weights", "wake", "sleep", "offload")


@dataclass(frozen=True)
class Step:
    first: int
    last: int
    count: int
    warm: bool
    split: bool
    total: float
    engine_wait: float
    reward_wait: float
    training: float
    handover: float
    actor: float  # this and the next are parts of `training`
    old_logprobs: float
    saving: float
    engine_busy: float
    tail: float  # what the engines would save if they were always full
    reward_load: float  # each worker's
    queued: float  # with no reward worker free
    queued_wait: float  # the same, while the trainer waited for rewards alone
    workers: int

    @property
    def other(self) -> float:
        return max(self.trainer_busy - self.training - self.handover, 0)

    @property
    def overhead(self) -> float:
        return self.handover + self.other

    @property
    def trainer_busy(self) -> float:
        return self.total - self.engine_wait - self.reward_wait

    @property
    def engine_work(self) -> float:
        busy = min(self.engine_busy, self.total - self.handover) if self.split else self.engine_wait
        return max(busy - self.tail, 0)

    def parts(self) -> dict[str, float]:
        return {
            "waiting for engines": self.engine_wait,
            "waiting for rewards": self.reward_wait,
            "training": self.training,
            "hand-over": self.handover,
            "other": self.other,
        }


def engine_waits(run: Run) -> tuple[Column, Column]:
    """The trainer's wait for engines at each step, and its hand-over.

    A replica that is generating takes weights only at the end of its round. What a sync takes
    beyond the run's quickest is therefore a wait for engines.
    """
    settings, sync = run.config.rollout, run.seconds("sync_weights")
    if not run.config.generates_samples:  # its `gen` only reads files
        return 0 * sync, run.seconds(*HANDOVER)
    late = (sync - sync.min()) * bool(settings.gpus and settings.max_staleness)
    return run.seconds("gen") + late, run.seconds(*HANDOVER) - late


def saved_by_doubling(run: Run, s: Step) -> float:
    """The engines' seconds that twice the replicas would save.

    On a GPU, a token step has a fixed cost, about that of a full replica's samples.
    """
    rollout = run.config.rollout
    fixed = FULL_REPLICA * max((rollout.gpus or run.launch.ranks) // rollout.tp, 1)
    lines = [line for line in run.detail if all(name != "testing" for name, *_ in line.spans)]
    lines = [line for line in lines if s.first <= line.step <= s.last] or lines
    levels = [(seconds, n) for line in lines for seconds, n, *_ in line.flow if seconds * n]
    if rollout.engine != "vllm" or not levels:
        return s.engine_work / 2
    share = sum(x * n / (n + fixed) for x, n in levels) / sum(x for x, _ in levels)
    return min(share * (s.engine_work + s.tail), s.engine_work) / 2


def mean_step(run: Run) -> Step:
    steady, warm = run.steady()
    steps, settings = run.steps[steady], run.config.rollout

    def seconds(*phases: str) -> float:
        return float(run.seconds(*phases)[steady].mean())

    def perf(name: str) -> float:
        return float(run.column(f"perf/{name}")[steady].mean())

    wait, handover = (float(column[steady].mean()) for column in engine_waits(run))
    workers = max(round(perf("reward_workers")), 1)
    load = perf("reward_work_s") / workers
    return Step(
        *(int(steps[0]), int(steps[-1]), len(steps), warm),
        split=bool(settings.gpus and not settings.replay),
        total=max(seconds("step") - seconds("testing"), 1e-9),
        engine_wait=wait,
        reward_wait=seconds("reward"),
        training=seconds(*TRAINING),
        handover=handover,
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
    )
