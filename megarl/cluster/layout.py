"""How ranks divide a model."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from megarl.config.schema import Config

# NCCL's channels in the groups of a weight sync. Its own 32 would take 2.6 GiB of each of 8 GPUs.
SYNC_CHANNELS = 8


@dataclass(frozen=True)
class Layout:
    """The size of each axis of parallelism. Data parallelism takes the ranks that remain."""

    ranks: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1  # chunks of layers on each pipeline stage
    cp: int = 1
    sequence_parallel: bool = False
    engine_tp: int = 1
    engine_gpus: int = 0  # beside the trainer's ranks. 0: the engines are inside those
    # Experts are split over the same ranks of a stage as TP, CP and DP divide.
    ep: int = 1
    etp: int = 1
    engine_ep: bool = False  # a replica's ranks hold whole experts, and not slices of all

    @classmethod
    def of(cls, config: Config, ranks: int) -> "Layout":
        parallel = config.parallel
        return cls(
            ranks,
            tp=parallel.tp,
            pp=parallel.pp,
            vpp=parallel.vpp,
            cp=parallel.cp,
            sequence_parallel=parallel.tp > 1 and parallel.sequence_parallel is not False,
            engine_tp=config.rollout.tp,
            engine_gpus=config.rollout.gpus,
            ep=parallel.ep,
            etp=parallel.etp,
            engine_ep=config.rollout.expert_parallel,
        )

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def expert_dp(self) -> int:
        """The copies of each expert."""
        return self.ranks // (self.etp * self.ep * self.pp)

    @property
    def exchanges_tokens(self) -> bool:
        """Whether tokens travel to other ranks' experts."""
        return self.ep * self.etp > 1

    @property
    def engine_ranks(self) -> int:
        return self.engine_gpus or self.ranks

    def layers_by_chunk(self, layers: int) -> list[int]:
        """How many layers each chunk has, in the order of the forward pass.

        The first chunks take the spare layers, because the last one also has the head.
        """
        chunks = self.pp * self.vpp
        even, spare = divmod(layers, chunks)
        return [even + 1] * spare + [even] * (chunks - spare)

    def layer_ranges(self, layers: int) -> list[range]:
        """The layers of each chunk. Chunk i is on pipeline stage i % pp."""
        bounds = accumulate(self.layers_by_chunk(layers), initial=0)
        return [range(first, end) for first, end in pairwise(bounds)]

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "CP": self.cp}
        sizes |= {"EP": self.ep, "ETP": self.etp}
        names = [f"{axis}{size}" for axis, size in sizes.items() if size > 1]
        if self.sequence_parallel:
            names.append("SP")
        names.append(f"DP{self.dp}")
        return " ".join(names)
