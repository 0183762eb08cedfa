"""What the trainer and a replica tell each other.

Rank 0 supervises through Ray. Requests and samples go between the mailboxes of any rank and the
replica.
"""

from dataclasses import dataclass

from megarl.cluster import mailbox
from megarl.config.schema import Config
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.monitor.pace import Pace
from megarl.reshard.expert_plan import ExpertPlan
from megarl.rollout.calls import StopStrings
from megarl.rollout.remote.adapters import AdaptedBase
from megarl.rollout.remote.link import Address


@dataclass(frozen=True)
class Setup:
    """The first message to each rank of a replica. Later ones go to its first rank alone."""

    config: Config
    spec: ModelSpec
    backend: Backend
    trainer_cards: list[str]  # the GPUs that trainer ranks are on
    network: mailbox.Network
    stops: StopStrings | None = None
    base: AdaptedBase | None = None  # if it is sent only adapters


@dataclass(frozen=True)
class Load:
    """The command to take new weights from the link at `address`."""

    address: Address
    version: int
    experts: ExpertPlan | None


@dataclass(frozen=True)
class Cancel:
    """The command to end these requests early, and report them as finished."""

    keys: list[Key]


@dataclass(frozen=True)
class Generate:
    """The command to start requests, and send their samples to `reply_to`."""

    requests: list[Request]
    reply_to: mailbox.Address
    together: int = 0  # as for `Fleet.submit`


Command = Generate | Load | Cancel


@dataclass(frozen=True)
class Finished:
    """A replica's samples, for the rank that asked for them."""

    samples: list[Sample]
    replica: mailbox.Address


@dataclass(frozen=True)
class Report:
    """A replica's message to rank 0, sent once its engine is up, and then as a sign of life."""

    address: mailbox.Address | None = None  # in the first
    finished: int = 0  # samples, since the last report
    unfinished: int = 0
    error: Exception | None = None  # that ends the replica
    warning: str = ""
    pace: Pace | None = None  # since the last weight sync. Rank 0 fills in the replica


def stall_seconds(config: Config) -> float:
    """How long a busy replica may go without progress.

    It is half the run's limit, so that a stalled replica restarts before the run is given up.
    """
    return 60 * config.run.stall_minutes / 2
