"""From scored samples, wherever they were generated, to each rank's packs for each update."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.algorithms.losses import token_weights
from megarl.cluster.groups import Groups
from megarl.config.schema import Algorithm
from megarl.data.packing import Pack, build_pack, plan_packs
from megarl.data.sample import Key, Sample, Summary
from megarl.models.spec import ModelSpec


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    packs: list[Pack]  # this rank's
    response_tokens: int  # over all ranks


@dataclass(frozen=True)
class Packer:
    spec: ModelSpec
    groups: Groups
    algorithm: Algorithm
    budget: int

    def __call__(
        self, held: Sequence[Sample], batch: Sequence[Summary], advantages: NDArray[np.float64]
    ) -> list[Update]:
        """`held` are the samples on this rank; `batch` describes all of them, in order.

        Every rank works out the same plan, so only the tokens need to travel.
        """
        layout = self.groups.layout
        # The interleaved schedule takes packs in rounds of one a stage. With a single round, its
        # first stage never leaves warm-up, and the exchange of shapes deadlocks.
        counts = {"multiple": layout.pp, "fewest": 2 * layout.pp} if layout.vpp > 1 else {}
        plans, owners, weights = [], dict[Key, int](), np.empty(len(batch))
        for members in self._split(batch):
            part = [batch[i] for i in members]
            responses = [s.response_tokens for s in part]
            weights[members] = token_weights(self.algorithm.loss_aggregation, responses)
            lengths = [s.tokens - 1 for s in part]
            costs = [self.spec.flops(*sizes) for sizes in zip(lengths, responses, strict=True)]
            plan = plan_packs(lengths, costs, layout.dp, self.budget, **counts)
            owners |= {part[i].key: r for r, packs in enumerate(plan) for p in packs for i in p}
            plans.append(([members[pack] for pack in plan[self.groups.dp_rank]], sum(responses)))

        mine = self._deliver(held, owners)

        def pack(members: NDArray[np.intp]) -> Pack:
            samples = [mine[batch[i].key] for i in members]
            repeats = np.array([len(s.response_ids) for s in samples], int)
            columns = {
                "advantage": advantages[members].astype(np.float32).repeat(repeats),
                "weight": weights[members].astype(np.float32).repeat(repeats),
                "engine": np.concatenate([np.empty(0, np.float32), *(s.logprobs for s in samples)]),
            }
            split = layout.tp if layout.sequence_parallel else 1
            return build_pack(samples, columns, layout.cp, self.groups.cp.rank(), split)

        return [Update([pack(members) for members in packs], tokens) for packs, tokens in plans]

    def _split(self, batch: Sequence[Summary]) -> list[NDArray[np.intp]]:
        """The samples of each update: whole groups, by prompt position."""
        _, position = np.unique([s.key.group for s in batch], return_inverse=True)
        update = position // (self.algorithm.prompts_per_update or len(batch))
        return [np.flatnonzero(update == u) for u in range(update.max() + 1)]

    def _deliver(self, held: Sequence[Sample], owners: dict[Key, int]) -> dict[Key, Sample]:
        by_owner: list[list[Sample]] = [[] for _ in range(self.groups.layout.dp)]
        for sample in held:
            by_owner[owners[sample.key]].append(sample)
        parcels = self.groups.world.exchange([by_owner[dp] for dp in self.groups.dp_ranks])
        return {sample.key: sample for parcel in parcels for sample in parcel}
