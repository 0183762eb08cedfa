"""What a checkpoint holds of the models, and this rank's share of it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megarl.checkpoint.boxes import Box, cut
from megarl.checkpoint.tensors import KINDS, Role
from megarl.models.table import tensor_shapes
from megarl.training.host_adam import Shard
from megarl.training.offload import Weights

if TYPE_CHECKING:  # Megatron may be imported only once it is patched
    from megarl.training.learner import Learner
    from megarl.training.network import Network


class Part(NamedTuple):
    role: str
    kind: str
    box: Box
    tensor: Tensor  # flat


class Models(NamedTuple):
    actor: "Learner"
    critic: "Learner | None"
    reference: "tuple[Network, Weights] | None"
    folder: Path  # Hugging Face's, for the config and the tokenizer

    @property
    def learners(self) -> list["Learner"]:
        return [learner for learner in (self.actor, self.critic) if learner]

    def roles(self) -> dict[str, Role]:
        def role(network: "Network", stored: torch.dtype, steps: int) -> Role:
            dtypes = (str(dtype).removeprefix("torch.") for dtype in (stored, network.dtype))
            return Role(tensor_shapes(network.spec), next(dtypes), next(dtypes), steps)

        roles = {x.role: role(x.network, torch.float32, x.adam_steps) for x in self.learners}
        if self.reference:
            roles["reference"] = role(self.reference[0], self.reference[0].dtype, 0)
        return roles

    def parts_to_write(self) -> list[Part]:
        """Over all ranks, each element once. They stay readable whatever is offloaded."""
        sources = [(x.role, x.network, x.weights, x.shards()) for x in self.learners]
        if self.reference:
            network, weights = self.reference
            groups, cp = network.groups, network.groups.layout.cp
            replica, replicas = groups.dp_rank * cp + groups.cp.rank(), groups.layout.dp * cp
            sources.append(("reference", network, weights, whole(network)[replica::replicas]))
        found: list[Part] = []
        for role, network, weights, shards in sources:
            steady = weights.steady([shard.state[0] for shard in shards])
            shards = [
                shard._replace(state=(weight, *shard.state[1:]))
                for shard, weight in zip(shards, steady, strict=True)
            ]
            found += parts(role, network, shards, copies=False)
        return found


def whole(network: "Network") -> list[Shard]:
    """A model without an optimizer."""
    return [Shard(p, 0, p, (p,)) for _, p in network.parameters]


def parts(role: str, network: "Network", shards: Iterable[Shard], copies: bool) -> Iterator[Part]:
    """Without `copies`, what several ranks hold comes from the first of them alone."""
    entries = {parameter: entry for entry, parameter in network.parameters}
    tp_rank, stage = network.groups.tp.rank(), network.groups.pp.rank()
    for parameter, start, _, state in shards:
        entry = entries[parameter]
        is_tied_copy = stage and entry.parameter.startswith("embedding.")
        if copies or not (is_tied_copy or (tp_rank and entry.shard_length is None)):
            boxes = list(cut(entry, tp_rank, parameter.shape, start, state[0].numel()))
            for kind, tensor in zip(KINDS, state, strict=False):
                flat = tensor.detach().view(-1)
                yield from (Part(role, kind, box, flat[box.span]) for box in boxes)
