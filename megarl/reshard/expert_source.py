"""The trainer's side of a sync of experts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.config.schema import Rollout
from megarl.models.entry import Entry, Weight
from megarl.models.mixture import router_of
from megarl.models.spec import ModelSpec
from megarl.reshard.expert_exchange import ExpertExchange, RoundBuffers
from megarl.reshard.expert_plan import ExpertPlan, Holder, colocated_plan, split_plan
from megarl.reshard.expert_weights import (
    MATRICES,
    ExpertShard,
    ExpertUpdate,
    ExpertWeights,
    StackedExperts,
    nth_part,
    replica_shards,
)

if TYPE_CHECKING:  # it imports Megatron, which a replica has no use for
    from megarl.cluster.groups import ProcessGroups


class ExpertSource:
    """This rank's experts as they are now. All ranks make one together, for each sync."""

    def __init__(
        self,
        shards: Sequence[tuple[Entry, Weight]],
        spec: ModelSpec,
        groups: "ProcessGroups",
        settings: Rollout,
        bucket_bytes: int,
    ) -> None:
        like = shards[0][1].detach().new_empty(0)
        self._dtype = like.dtype
        self._world = groups.world
        self._hidden = spec.hidden
        self._replica = replica_shards(spec, settings)
        self._limit = bucket_bytes // 2 // like.element_size()  # half to send, half to receive
        self.weights = _trainer_weights(shards, spec, groups)
        self.copy = groups.expert_dp.rank()
        self.copies = groups.layout.expert_dp
        # The same ranks, if there is one stage. NCCL's buffers for the tokens then serve here too.
        self._group = groups.expert_model if groups.layout.pp > 1 else groups.experts
        self._ranks = dist.get_process_group_ranks(self._group)
        holders = groups.world.gather(Holder(tuple(self.weights.layers), self.weights.shard))
        self._holders = tuple(holders[rank] for rank in self._ranks)
        self.fingerprints = self._gather_fingerprints(spec, self._group)

    def for_own_engine(self) -> ExpertUpdate:
        """Where every rank has an engine. All ranks must run the update to its end."""
        wanted = tuple(self._replica[rank % len(self._replica)] for rank in self._ranks)
        plan = colocated_plan(self._holders, wanted, self._hidden, self._limit)
        parts = self._exchange(plan).run(self.weights, self._all_to_all)
        return ExpertUpdate(self.fingerprints, parts)

    @cached_property
    def to_replicas(self) -> ExpertExchange:
        """The exchange with a replica on GPUs of its own. All copies have the same plan."""
        return self._exchange(split_plan(self._holders, self._replica, self._hidden, self._limit))

    def _exchange(self, plan: ExpertPlan) -> ExpertExchange:
        return ExpertExchange(plan, self._group.rank(), self._dtype, self._world.device)

    def _all_to_all(self, buffers: RoundBuffers) -> None:
        """Within one copy, because NCCL connects every pair of a group, even for no bytes."""
        outgoing, incoming = buffers
        dist.all_to_all_single(
            incoming.flat, outgoing.flat, incoming.sizes, outgoing.sizes, self._group
        )

    def _gather_fingerprints(self, spec: ModelSpec, group: dist.ProcessGroup) -> Tensor:
        shape = (len(spec.expert_layers), router_of(spec).experts, len(MATRICES), spec.expert_ffn)
        fingerprints = torch.zeros(shape, dtype=self._dtype, device=self._world.device)
        own = self.weights.own_fingerprints(fingerprints)
        for layer in self.weights.layers:
            own[spec.expert_layers.index(layer)] = self.weights.fingerprint(layer)
        if group.size() > 1:
            dist.all_reduce(fingerprints, group=group)  # exact: all other terms are 0
        return fingerprints


class _Layers(Mapping[int, StackedExperts]):
    """Each layer's stacks. Those with adapters are merged as they are needed, a layer at a time."""

    def __init__(self, layers: dict[int, tuple[Weight, Weight]]) -> None:
        self._numbers = list(layers)
        self._stacks = lru_cache(maxsize=1)(
            lambda layer: StackedExperts(*(stack.detach() for stack in layers[layer]))
        )

    def __getitem__(self, layer: int) -> StackedExperts:
        return self._stacks(layer)

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


def _trainer_weights(
    shards: Sequence[tuple[Entry, Weight]], spec: ModelSpec, groups: "ProcessGroups"
) -> ExpertWeights:
    stacks = {entry.parameter: shard for entry, shard in shards if entry.stack}
    layers = {}
    for layer in spec.expert_layers:
        module = f"decoder.layers.{layer}.mlp.experts"
        if f"{module}.down" in stacks:
            layers[layer] = (stacks[f"{module}.gate_and_up"], stacks[f"{module}.down"])
    experts = nth_part(router_of(spec).experts, groups.ep.rank(), groups.layout.ep)
    neurons = nth_part(spec.expert_ffn, groups.etp.rank(), groups.layout.etp)
    return ExpertWeights(ExpertShard(experts, neurons), _Layers(layers))
