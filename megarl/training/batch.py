"""From scored samples, wherever they were generated, to each rank's packs for each update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.algorithms.losses import token_weights
from megarl.cluster.groups import Groups
from megarl.config.algorithm import Algorithm
from megarl.data.packing import Pack, build_pack
from megarl.data.planning import bundle, plan_packs
from megarl.data.sample import Key, Sample, Summary
from megarl.models.spec import ModelSpec

Indices = NDArray[np.intp]
Old = Literal["own", "trainer", "engine"]
WITNESSES = 8


@dataclass(frozen=True)
class Update:
    """One optimizer step. The counts are over all ranks."""

    packs: list[Pack]  # this rank's
    old: Old  # whose log-probs are the old policy's
    response_tokens: int
    computed_tokens: int  # of those; the rest have no gradient
    flops: float  # of one forward pass
    skipped_entropy: float  # the sum over the rest, estimated from the engine's log-probs


class _Plan(NamedTuple):
    ranks: list[list[list[Indices]]]  # each rank's packs, each pack's bundles
    flops: float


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
        parts, weights = self._split(batch), np.empty(len(batch))
        lengths = np.array([s.response_tokens for s in batch])
        for members in parts:
            weights[members] = token_weights(self.algorithm.loss_aggregation, lengths[members])
        useful = [self._with_gradient(part, advantages) for part in parts]
        plans = [self._plan(batch, members) for members in useful]
        owners = {
            batch[i].key: rank
            for plan in plans
            for rank, packs in enumerate(plan.ranks)
            for bundles in packs
            for members in bundles
            for i in members
        }
        mine, layout = self._deliver(held, owners), self.groups.layout

        def pack(bundles: list[Indices], old: Old) -> Pack:
            order = np.concatenate([np.empty(0, np.intp), *bundles])
            engine = [np.empty(0, np.float32), *(mine[batch[i].key].logprobs for i in order)]
            columns = {
                "advantage": advantages[order].astype(np.float32).repeat(lengths[order]),
                "weight": weights[order].astype(np.float32).repeat(lengths[order]),
                "engine": np.concatenate(engine),
            }
            if old == "engine":
                columns["old"] = columns["engine"]
            samples = [[mine[batch[i].key] for i in members] for members in bundles]
            split = layout.tp if layout.sequence_parallel else 1
            return build_pack(samples, columns, layout.cp, self.groups.cp.rank(), split)

        updates: list[Update] = []
        for members, kept, (ranks, flops) in zip(parts, useful, plans, strict=True):
            # The first update runs on the weights that sampled it, and is its own old policy.
            old: Old = self.algorithm.old_logprobs if updates else "own"
            packs = [pack(bundles, old) for bundles in ranks[self.groups.dp_rank]]
            tokens, computed = int(lengths[members].sum()), int(lengths[kept].sum())
            entropy = sum(batch[i].surprisal for i in np.setdiff1d(members, kept))
            updates.append(Update(packs, old, tokens, computed, flops, entropy))
        return updates

    def _with_gradient(self, members: Indices, advantages: NDArray[np.float64]) -> Indices:
        if self.algorithm.kl.coef or self.algorithm.entropy_coef:
            return members
        # A broken engine earns no advantage at all, and the gap alarm must still see some samples.
        useful = members[advantages[members] != 0]
        return useful if len(useful) else members[:WITNESSES]

    def _plan(self, batch: Sequence[Summary], members: Indices) -> _Plan:
        layout, part, limit = self.groups.layout, [batch[i] for i in members], self.budget
        if layout.dp > 1:  # several bundles a rank, or the ranks can't be balanced
            limit = min(limit, sum(s.tokens for s in part) // (4 * layout.dp))
        bundles = bundle(part, limit)
        costs = [
            sum(self.spec.flops(part[i].tokens - 1, part[i].response_tokens) for i in b.members)
            - (len(b.members) - 1) * self.spec.flops(part[b.members[0]].prompt_tokens - 1, 0)
            for b in bundles
        ]
        # The interleaved schedule takes packs in rounds of one a stage. With a single round, its
        # first stage never leaves warm-up, and the exchange of shapes deadlocks.
        counts = {"multiple": layout.pp, "fewest": 2 * layout.pp} if layout.vpp > 1 else {}
        plan = plan_packs([b.length for b in bundles], costs, layout.dp, self.budget, **counts)
        ranks = [[[members[bundles[b].members] for b in p] for p in packs] for packs in plan]
        return _Plan(ranks, sum(costs))

    def _split(self, batch: Sequence[Summary]) -> list[Indices]:
        """The samples of each update: whole groups, by prompt position."""
        _, position = np.unique([s.key.group for s in batch], return_inverse=True)
        update = position // (self.algorithm.prompts_per_update or len(batch))
        return [np.flatnonzero(update == u) for u in range(update.max() + 1)]

    def _deliver(self, held: Sequence[Sample], owners: dict[Key, int]) -> dict[Key, Sample]:
        by_owner: list[list[Sample]] = [[] for _ in range(self.groups.layout.dp)]
        for sample in held:
            if sample.key in owners:
                by_owner[owners[sample.key]].append(sample)
        parcels = self.groups.world.exchange([by_owner[dp] for dp in self.groups.dp_ranks])
        return {sample.key: sample for parcel in parcels for sample in parcel}
