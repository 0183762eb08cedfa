"""A job with every memory setting decided: what the byte counts and the cost model take."""

from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.memory.hardware import Hardware
from megarl.memory.workload import Workload


class Packing(NamedTuple):
    """The settings that may differ from stage to stage."""

    tokens: int
    recompute: str


class Setup(NamedTuple):
    """The settings that hold for a whole run."""

    work: Workload
    hardware: Hardware
    layout: Layout
    offload: frozenset[str]
    host_step: bool  # whether an offloaded optimizer computes on the host
    sleep: bool  # whether the engine frees its memory while the actor trains
    kv_bytes: float  # of the KV cache on each GPU

    @property
    def split(self) -> bool:
        """Whether engines generate on GPUs of their own."""
        return bool(self.layout.engine_gpus) and self.work.train and self.work.generate

    @property
    def parks_reward_model(self) -> bool:
        """Whether it leaves the GPU for training. Beside split engines it scores all the time."""
        return "reward_model" in self.offload and not self.split

    @property
    def engines_beside(self) -> int:
        """The number of the engines' GPUs that are on the first trainer's node."""
        if not self.split:
            return 0
        spare = self.hardware.per_node - self.hardware.local
        return min(self.layout.engine_gpus, spare)

    @property
    def room(self) -> float:
        """The bytes of a GPU that it may fill."""
        return self.hardware.gpu_bytes * self.work.config.memory.gpu_fraction
