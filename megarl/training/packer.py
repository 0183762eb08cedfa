"""From scored samples, wherever they were generated, to each rank's packs for each update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megarl.algorithms.advantages import Array
from megarl.algorithms.losses import LOSSES, token_weights
from megarl.cluster.groups import ProcessGroups
from megarl.config.algorithm import Algorithm
from megarl.data.packing import Pack, build_pack
from megarl.data.planning import bundle, plan_packs
from megarl.data.sample import Key, Sample, Summary
from megarl.models.spec import ModelSpec
from megarl.training.batch import Batch, Indices, Old, Update

WITNESSES = 8
Bundles = list[Indices]  # of one pack


class Lag(NamedTuple):
    """Of a run whose samples may be stale."""

    version: int  # of the actor
    kept_cache: bool  # then a token is fresh only if those before it are

    def fresh(self, sample: Sample) -> np.ndarray:
        own = sample.versions == self.version
        return (own & own[0] if self.kept_cache else own).astype(np.float32)


class _Plan(NamedTuple):
    ranks: list[list[Bundles]]  # each rank's packs
    flops: float


@dataclass(frozen=True)
class Packer:
    spec: ModelSpec
    groups: ProcessGroups
    algorithm: Algorithm
    budget: int
    response_limit: int = 1  # what `seq_mean_token_sum_norm` divides by, unless that is set
    critic_prompts: int | None = None  # in each of the critic's updates, if not as the actor's

    def __call__(
        self,
        held: Sequence[Sample],
        summaries: Sequence[Summary],
        advantages: Array | None,
        lag: Lag | None = None,
    ) -> Batch:
        """`held` are the samples on this rank; `summaries` describe all of them, in order.

        Every rank works out the same plan, so only the tokens need to travel. `advantages` are
        given if they are known already, one for each response.
        """
        algorithm, dp_rank = self.algorithm, self.groups.dp_rank
        lengths = np.array([s.response_tokens for s in summaries])
        parts = _split(summaries, algorithm.prompts_per_update)
        useful = [self._with_gradient(part, advantages) for part in parts]
        plans = [self._plan(summaries, members, self.groups.layout.dp) for members in useful]
        owners = np.full(len(summaries), -1)
        for plan in plans:
            for rank, packs in enumerate(plan.ranks):
                owners[_join([members for bundles in packs for members in bundles])] = rank
        mine = self._deliver(held, {s.key: o for s, o in zip(summaries, owners, strict=True)})

        def update(
            part: Indices, kept: Indices, plan: list[Bundles], old: Old, flops: float
        ) -> Update:
            weights = np.zeros(len(summaries), np.float32)
            norm = algorithm.loss_norm_tokens or self.response_limit
            weights[part] = token_weights(algorithm.loss_aggregation, lengths[part], norm)
            known = {"weight": weights} | ({} if advantages is None else {"advantage": advantages})
            orders, packs, flat = [_join(bundles) for bundles in plan], [], []
            for order, bundles in zip(orders, plan, strict=True):
                columns = {
                    k: v[order].astype("f4").repeat(lengths[order]) for k, v in known.items()
                }
                samples = [[mine[summaries[i].key] for i in members] for members in bundles]
                flat.append([sample for group in samples for sample in group])
                if lag:
                    columns["fresh"] = np.concatenate([weights[:0], *map(lag.fresh, flat[-1])])
                packs.append(self._pack(samples, columns, old))
            tokens, computed = int(lengths[part].sum()), int(lengths[kept].sum())
            entropy = sum(summaries[i].surprisal for i in np.setdiff1d(part, kept))
            return Update(packs, orders, flat, old, tokens, computed, flops, entropy)

        updates: list[Update] = []
        for part, kept, plan in zip(parts, useful, plans, strict=True):
            # The first update is its own old policy, unless that is to be a stale engine's.
            # A KL in the reward needs the old log-probs sooner than that.
            first: Old = "trainer" if algorithm.kl_in_reward else "own"
            behind = lag and algorithm.old_logprobs == "engine"
            old = algorithm.old_logprobs if updates or behind else first
            updates.append(update(part, kept, plan.ranks[dp_rank], old, plan.flops))
        critic_updates = updates if algorithm.has_critic else []
        if critic_updates and self.critic_prompts not in (None, algorithm.prompts_per_update):
            critic_updates = []
            for part in _split(summaries, self.critic_prompts):  # samples stay on their ranks
                (packs,), _ = self._plan(summaries, part[owners[part] == dp_rank], 1)
                critic_updates.append(update(part, part, packs, "own", 0))
        own = np.flatnonzero(owners == dp_rank)
        return Batch(self.groups, summaries, lengths, own, advantages, updates, critic_updates)

    def _pack(self, bundles: list[list[Sample]], columns: dict[str, np.ndarray], old: Old) -> Pack:
        layout, engine = self.groups.layout, [s.logprobs for samples in bundles for s in samples]
        columns["engine"] = np.concatenate([np.empty(0, np.float32), *engine])
        if old == "engine":
            columns["old"] = columns["engine"]
        split = layout.tp if layout.sequence_parallel else 1
        return build_pack(bundles, columns, layout.cp, self.groups.cp.rank(), split)

    def _with_gradient(self, members: Indices, advantages: Array | None) -> Indices:
        algorithm = self.algorithm
        other_terms = algorithm.kl.coef or algorithm.entropy_coef
        if advantages is None or other_terms or algorithm.loss_name not in LOSSES:
            return members
        # A broken engine earns no advantage at all, and the gap alarm must still see some samples.
        useful = members[advantages[members] != 0]
        return useful if len(useful) else members[:WITNESSES]

    def _plan(self, batch: Sequence[Summary], members: Indices, dp: int) -> _Plan:
        layout, part, limit = self.groups.layout, [batch[i] for i in members], self.budget
        if dp > 1:  # several bundles a rank, or the ranks can't be balanced
            limit = min(limit, sum(s.tokens for s in part) // (4 * dp))
        bundles = bundle(part, limit)
        costs = [
            sum(self.spec.flops(part[i].tokens - 1, part[i].response_tokens) for i in b.members)
            - (len(b.members) - 1) * self.spec.flops(part[b.members[0]].prompt_tokens - 1, 0)
            for b in bundles
        ]
        # The interleaved schedule takes packs in rounds of one a stage. With a single round, its
        # first stage never leaves warm-up, and the exchange of shapes deadlocks.
        counts = {"multiple": layout.pp, "fewest": 2 * layout.pp} if layout.vpp > 1 else {}
        plan = plan_packs([b.length for b in bundles], costs, dp, self.budget, **counts)
        ranks = [[[members[bundles[b].members] for b in p] for p in packs] for packs in plan]
        return _Plan(ranks, sum(costs))

    def _deliver(self, held: Sequence[Sample], owners: dict[Key, int]) -> dict[Key, Sample]:
        by_owner: list[list[Sample]] = [[] for _ in range(self.groups.layout.dp)]
        for sample in held:
            if owners[sample.key] >= 0:
                by_owner[owners[sample.key]].append(sample)
        parcels = self.groups.world.exchange([by_owner[dp] for dp in self.groups.dp_ranks])
        return {sample.key: sample for parcel in parcels for sample in parcel}


def _split(summaries: Sequence[Summary], prompts: int | None) -> list[Indices]:
    """The samples of each update: whole groups, by prompt position."""
    _, position = np.unique([s.key.group for s in summaries], return_inverse=True)
    update = position // (prompts or len(summaries))
    return [np.flatnonzero(update == u) for u in range(update.max() + 1)]


def _join(parts: Sequence[Indices]) -> Indices:
    return np.concatenate([np.empty(0, np.intp), *parts])
