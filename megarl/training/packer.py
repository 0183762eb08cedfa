"""From scored samples, wherever they were generated, to each rank's packs for each update."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from megarl.algorithms.advantages import Array
from megarl.algorithms.losses import LOSSES, token_weights
from megarl.cluster.groups import ProcessGroups
from megarl.config.algorithm import Algorithm
from megarl.config.teacher import Teacher
from megarl.data.packing import Pack, build_pack
from megarl.data.planning import Bundle, bundle, plan_packs
from megarl.data.sample import ROUTES, Key, Sample, Summary
from megarl.data.summaries import Summaries
from megarl.models.spec import ModelSpec
from megarl.training.balance import Balance
from megarl.training.batch import Batch, Indices, Old, Update
from megarl.training.lines import Lines

_WITNESSES = 8  # samples that an update without any gradient still computes
_BUNDLES_PER_RANK = 4  # at least, or the ranks can't be balanced
_NO_OWNER = -1  # of a sample that no rank computes

Bundles = list[Indices]  # of one pack, each with its lines
Parts = dict[str | None, Indices]  # an update's computed samples, by the role of their teacher


class Lag(NamedTuple):
    """What tells fresh tokens from stale ones, in a run whose samples may be stale."""

    version: int  # of the actor
    kept_cache: bool  # then a token is fresh only if those before it are

    def fresh(self, sample: Sample) -> np.ndarray:
        """1 for each token that the actor's current weights sampled, and 0 for the others."""
        is_fresh = sample.versions == self.version
        if self.kept_cache:
            is_fresh &= is_fresh[0]
        return is_fresh.astype(np.float32)


class _Plan(NamedTuple):
    """This rank's part in one update. Samples are named by their place in the step."""

    members: Indices  # the update's samples
    computed: Parts  # those of them that are in a pack, on any rank
    packs: list[tuple[str | None, Bundles]]  # each with its teacher
    flops: float  # of these packs


class _Item(NamedTuple):
    """A bundle, which goes into one pack as a whole."""

    lines: Indices
    length: int
    flops: float


class _Step(NamedTuple):
    """What one rank knows of a step's samples, once its own have arrived."""

    summaries: Summaries
    lines: Lines
    owners: Indices  # the data-parallel rank that computes each sample
    lengths: Indices
    advantages: Array | None
    lag: Lag | None
    delivered: dict[Key, list[Sample]]  # the lines of each sample

    def samples(self, lines: Indices) -> list[Sample]:
        numbers = lines - self.lines.firsts[self.lines.sample_of[lines]]  # within their samples
        keys = [self.lines.summary(line).key for line in lines]
        return [self.delivered[key][number] for key, number in zip(keys, numbers, strict=True)]


@dataclass(frozen=True)
class Packer:
    """Splits a step's samples into updates, balances them over the ranks, and packs them."""

    spec: ModelSpec
    groups: ProcessGroups
    algorithm: Algorithm
    budget: int  # tokens in a pack
    response_limit: int = 1  # what `seq_mean_token_sum_norm` divides by, unless that is set
    critic_prompts: int | None = None  # in each of the critic's updates, if not as the actor's
    teacher: Teacher = field(default_factory=Teacher)
    alignment: int = 1  # each rank's share of a pack's tokens is padded to a multiple of this

    def __call__(
        self,
        held: Sequence[Sample],
        summaries: Summaries,
        advantages: Array | None,
        lag: Lag | None = None,
    ) -> Batch:
        """Makes this rank's batch. All work out who gets which sample, and each packs its own.

        `held` are the samples on this rank, and `summaries` describe all that are trained on.
        `advantages` are given if they are known already, one for each response.
        """
        lines = Lines(summaries)
        in_updates = _split(summaries, self.algorithm.prompts_per_update)
        useful = [self._with_gradient(members, advantages) for members in in_updates]
        computed = [self._by_teacher(summaries, samples) for samples in useful]
        owners = self._owners(summaries, lines, computed)
        own = np.flatnonzero(owners == self.groups.dp_rank)

        lengths = summaries.column("response_tokens").astype(np.intp)
        delivered = self._deliver(held, summaries, owners)
        step = _Step(summaries, lines, owners, lengths, advantages, lag, delivered)
        plans = [
            self._plan(step, members, parts)
            for members, parts in zip(in_updates, computed, strict=True)
        ]
        flops = self._total_flops(plans)
        updates = [
            self._update(step, plan, flops[i], self._old_policy(is_first=i == 0, lag=lag))
            for i, plan in enumerate(plans)
        ]
        critic_updates = self._critic_updates(step, updates)
        return Batch(
            self.groups,
            summaries,
            lengths,
            own,
            advantages,
            updates,
            critic_updates,
            lines.lengths,
            lines.of(own),
        )

    def _old_policy(self, is_first: bool, lag: Lag | None) -> Old:
        """Where an update's old log-probs come from.

        The first update is its own old policy, unless that is to be a stale engine's, or the old
        log-probs are needed sooner than that.
        """
        configured = self.algorithm.old_logprobs
        if not is_first or (lag and configured == "engine"):
            return configured
        return "trainer" if self.algorithm.needs_old_first else "own"

    def _critic_updates(self, step: _Step, updates: list[Update]) -> list[Update]:
        """The actor's updates, unless the critic's have another size. No sample changes rank."""
        if not self.algorithm.has_critic:
            return []
        if self.critic_prompts in (None, self.algorithm.prompts_per_update):
            return updates
        return [
            self._update(step, self._plan(step, members, {None: members}, self.budget), 0, "own")
            for members in _split(step.summaries, self.critic_prompts)
        ]

    def _update(self, step: _Step, plan: _Plan, flops: float, old: Old) -> Update:
        lengths = step.lengths[plan.members]
        norm_tokens = self.algorithm.loss_norm_tokens or self.response_limit
        weights = np.zeros(len(step.summaries), np.float32)
        weights[plan.members] = token_weights(self.algorithm.loss_aggregation, lengths, norm_tokens)

        members = [_join(bundles) for _, bundles in plan.packs]
        skipped = plan.members[step.owners[plan.members] == _NO_OWNER]
        packs = [
            replace(self._pack(step, bundles, weights, old), teacher=teacher)
            for teacher, bundles in plan.packs
        ]
        tokens = {role: int(step.lengths[part].sum()) for role, part in plan.computed.items()}
        return Update(
            packs=packs,
            members=members,
            samples=[step.samples(in_pack) for in_pack in members],
            old=old,
            response_tokens=int(lengths.sum()),
            computed_tokens=sum(tokens.values()),
            flops=flops,
            skipped_entropy=float(step.summaries.column("surprisal")[skipped].sum()),
            teacher_tokens=tokens,
            has_episode_lines=bool((step.lines.counts[plan.members] > 1).any()),
            alignment=self.alignment,
        )

    def _pack(self, step: _Step, bundles: Bundles, weights: np.ndarray, old: Old) -> Pack:
        """One pack, with the columns that are known before any model has seen it."""
        lines = _join(bundles)
        samples = step.samples(lines)
        lengths = step.lines.lengths[lines]
        members = step.lines.sample_of[lines]
        columns = {"weight": weights[members].repeat(lengths)}
        if step.advantages is not None:
            columns["advantage"] = step.advantages[members].astype(np.float32).repeat(lengths)
        if step.lag:
            columns["fresh"] = _join_floats([step.lag.fresh(sample) for sample in samples])
        columns["engine"] = _join_floats([sample.logprobs for sample in samples])
        if old == "engine":
            columns["old"] = columns["engine"]

        layout = self.groups.layout
        multiple = self.alignment * (layout.tp if layout.sequence_parallel else 1)
        bundled = [step.samples(together) for together in bundles]
        return build_pack(bundled, columns, layout.cp, self.groups.cp.rank(), multiple)

    def _with_gradient(self, members: Indices, advantages: Array | None) -> Indices:
        """Leaves out the samples that are known to have no gradient: those with no advantage."""
        algorithm = self.algorithm
        has_router_terms = algorithm.balance_coef or algorithm.router_z_coef
        has_other_terms = algorithm.kl.coef or algorithm.entropy_coef or has_router_terms
        needs_all = has_other_terms or self.teacher.paths or algorithm.importance.normalize
        if advantages is None or needs_all or algorithm.loss_name not in LOSSES:
            return members
        # A broken engine earns no advantage at all, and the gap alarm must still see some samples.
        useful = members[advantages[members] != 0]
        return useful if len(useful) else members[:_WITNESSES]

    def _by_teacher(self, summaries: Summaries, samples: Indices) -> Parts:
        """Parts that share no pack, so that a teacher reads only its own samples."""
        sources = defaultdict(list)
        for place, source in enumerate(summaries.sources):
            sources[self.teacher.role_for(source)].append(place)
        of_samples = summaries.column("source")[samples]
        parts = {role: samples[np.isin(of_samples, places)] for role, places in sources.items()}
        return {role: part for role, part in parts.items() if len(part)}

    def _owners(self, summaries: Summaries, lines: Lines, computed: list[Parts]) -> Indices:
        """The data-parallel rank of each sample. `computed` has the samples of each update."""
        parts = [part for of_update in computed for part in of_update.values()]
        owners = np.full(len(summaries), _NO_OWNER)
        dp = self.groups.layout.dp
        if dp == 1:
            owners[_join(parts)] = 0
            return owners
        balance = Balance(self.spec, summaries, lines)
        for samples in parts:
            owners[samples] = balance.owners(samples, dp, self._bundle_limit(summaries, samples))
        return owners

    def _bundle_limit(self, summaries: Summaries, samples: Indices) -> int:
        """The most tokens in a bundle, among these samples of one update."""
        dp = self.groups.layout.dp
        if dp == 1:
            return self.budget
        return min(self.budget, int(summaries.tokens[samples].sum()) // (_BUNDLES_PER_RANK * dp))

    def _total_flops(self, plans: Sequence[_Plan]) -> list[float]:
        """Of each update, over the data-parallel ranks."""
        if not plans:
            return []
        groups = self.groups
        by_dp_rank = np.zeros((groups.layout.dp, len(plans)))
        own = np.array([plan.flops for plan in plans], float)
        by_dp_rank[groups.dp_ranks] = groups.world.stack(own)
        totals: list[float] = by_dp_rank.sum(0).tolist()
        return totals

    def _plan(self, step: _Step, members: Indices, computed: Parts, limit: int = 0) -> _Plan:
        """Spreads the lines of this rank's share of the `computed` samples over its packs.

        Each part gets packs on every rank, if only empty ones. `limit` overrides the bundles'.
        """
        packs = []
        flops = 0.0
        for teacher, samples in computed.items():
            own = samples[step.owners[samples] == self.groups.dp_rank]
            items = self._items(
                step.lines, own, limit or self._bundle_limit(step.summaries, samples)
            )
            for places in self._fill(items):
                packs.append((teacher, [items[i].lines for i in places]))
            flops += sum(item.flops for item in items)
        return _Plan(members, computed, packs, flops)

    def _items(self, lines: Lines, samples: Indices, limit: int) -> list[_Item]:
        """The samples of one line, bundled by their prompts, and each line of the others."""
        has_several = lines.counts[samples] > 1
        places = lines.firsts[samples[~has_several]]
        chosen = [lines.summary(place) for place in places]
        items = [
            _Item(places[each.members], each.length, self._flops(each, chosen))
            for each in bundle(chosen, limit)
        ]
        for place in lines.of(samples[has_several]).tolist():
            line = lines.summary(place)
            flops = self.spec.flops(line.tokens - 1, line.response_tokens)
            items.append(_Item(np.array([place]), line.tokens - 1, flops))
        return items

    def _fill(self, items: Sequence[_Item]) -> list[list[int]]:
        """This rank's packs, as places among the items."""
        lengths = [item.length for item in items]
        costs = [item.flops for item in items]
        layout = self.groups.layout
        multiple = 1
        fewest = 1
        if layout.vpp > 1:
            # The interleaved schedule takes packs in rounds of one a stage. With a single round,
            # its first stage never leaves warm-up, and the exchange of shapes deadlocks.
            multiple = layout.pp
            fewest = 2 * layout.pp
        packs = plan_packs(lengths, costs, self.budget, multiple, fewest)
        # Ranks that exchange tokens meet in every expert layer, so they need equally many packs.
        while layout.exchanges_tokens:
            counts = self.groups.world.stack(np.array(len(packs)))
            if counts.min() == counts.max():
                break
            packs = plan_packs(lengths, costs, self.budget, multiple, int(counts.max()))
        return packs

    def _flops(self, together: Bundle, summaries: Sequence[Summary]) -> float:
        """The cost of a bundle's forward pass, in which the prompt counts once."""
        members = [summaries[i] for i in together.members]
        apart = sum(self.spec.flops(each.tokens - 1, each.response_tokens) for each in members)
        prompt = self.spec.flops(members[0].prompt_tokens - 1, 0)
        return apart - (len(members) - 1) * prompt

    def _deliver(
        self, held: Sequence[Sample], summaries: Summaries, owners: Indices
    ) -> dict[Key, list[Sample]]:
        """Sends each held sample to the ranks that compute it. Returns the lines that arrive."""
        places = summaries.places([sample.key for sample in held])
        by_owner: list[list[Sample]] = [[] for _ in range(self.groups.layout.dp)]
        for sample, place in zip(held, places, strict=True):
            if place is not None and owners[place] != _NO_OWNER:
                by_owner[owners[place]].extend(sample.lines)
        parcels = [parcel or None for parcel in self._parcels(by_owner)]
        received = filter(None, self.groups.world.exchange(parcels))
        delivered = defaultdict(list)
        for line in chain.from_iterable(received):
            delivered[line.key].append(line)
        return delivered

    def _parcels(self, by_owner: list[list[Sample]]) -> list[list[Sample]]:
        """The samples for each rank of the world, with only the routes and images it needs."""
        groups = self.groups
        if self.spec.router is None and self.spec.tower is None:
            return [by_owner[dp] for dp in groups.dp_ranks]
        parcels = {}
        for stage in range(groups.layout.pp):
            columns = []
            if self.spec.router and self.algorithm.replays_engine_routes:
                layers = self.spec.stage_expert_layers(groups.layout, stage)
                columns = [self.spec.expert_layers.index(layer) for layer in layers]
            for dp, samples in enumerate(by_owner):
                parcels[dp, stage] = [_with_route_columns(sample, columns) for sample in samples]
                if stage:
                    parcels[dp, stage] = list(map(_without_image_files, parcels[dp, stage]))
        return [parcels[place] for place in zip(groups.dp_ranks, groups.pp_ranks, strict=True)]


def _with_route_columns(sample: Sample, columns: list[int]) -> Sample:
    """The sample with the routes of only some expert layers."""
    routes = sample.inputs.get(ROUTES)
    if routes is None or len(columns) == routes.shape[1]:
        return sample
    inputs = {name: rows for name, rows in sample.inputs.items() if name != ROUTES}
    if columns:
        inputs[ROUTES] = routes.take(columns, axis=1)
    return replace(sample, inputs=inputs)


def _without_image_files(sample: Sample) -> Sample:
    """For the stages after the first, which has the tower."""
    return replace(sample, images=tuple(image.without_content() for image in sample.images))


def _split(summaries: Summaries, prompts: int | None) -> list[Indices]:
    """The samples of each update: whole groups, by prompt position."""
    if not summaries:
        return []
    places = summaries.group_places
    size = prompts or len(summaries)
    starts = places.searchsorted(np.arange(size, places[-1] + 1, size))
    return np.split(np.arange(len(summaries)), starts)


def _join(parts: Sequence[Indices]) -> Indices:
    return np.concatenate([np.empty(0, np.intp), *parts])


def _join_floats(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *parts])
