"""What trainer rank 0 and a replica tell each other."""

from dataclasses import dataclass, field

from megarl.config.schema import Config
from megarl.data.sample import Sample
from megarl.engines.engine import Request
from megarl.models.backend import Backend
from megarl.models.spec import ModelSpec
from megarl.rollout.remote.link import Address


@dataclass(frozen=True)
class Setup:
    """Every rank's first message. Commands go to the replica's first rank alone."""

    config: Config
    spec: ModelSpec
    backend: Backend
    taken: list[str]  # the GPUs that trainer ranks are on


@dataclass(frozen=True)
class Load:
    address: Address
    version: int


Command = list[Request] | Load


@dataclass(frozen=True)
class Report:
    """Sent once the engine is up, and then as it generates."""

    finished: list[Sample] = field(default_factory=list)
    error: Exception | None = None  # its last words
    warning: str = ""
