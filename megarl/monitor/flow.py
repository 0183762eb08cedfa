"""What the scheduler tells the monitor after each of its rounds."""

from typing import NamedTuple


class Flow(NamedTuple):
    """How many samples are at each stage, and how much work has been done."""

    running: int  # samples with the engines, queued and paused ones too
    unscored: int  # samples that wait for their reward
    ready: int  # whole groups that wait for the trainer
    tokens: int  # of all training samples that have finished since the start
    reward_seconds: float  # that all workers have spent since the start
    replicas: int
    reward_workers: int
