"""What a checkpoint holds of the models, and this rank's share of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from megarl.checkpoint import tensors
from megarl.checkpoint.boxes import Box, cut
from megarl.checkpoint.tensors import KINDS
from megarl.models.ownership import Place, held, owned
from megarl.models.table import tensor_shapes
from megarl.training.host_adam import Shard
from megarl.training.role import Role

if TYPE_CHECKING:  # Megatron may be imported only once it is patched
    from megarl.training.network import Network


class Part(NamedTuple):
    role: str
    kind: str
    box: Box
    tensor: Tensor  # flat


def stored_form(role: Role) -> tensors.Role:
    """What a checkpoint's index says of a role. Trained weights are stored as their masters."""
    network = role.network
    trained_in = str(network.dtype).removeprefix("torch.")
    if role.learner:
        return tensors.Role(
            tensor_shapes(network.spec), "float32", trained_in, role.learner.adam_steps
        )
    return tensors.Role(tensor_shapes(network.spec), trained_in, trained_in, 0)


def parts_to_write(roles: Mapping[str, Role]) -> list[Part]:
    """Over all ranks, each element once. They stay readable whatever is offloaded."""
    found: list[Part] = []
    for name, role in roles.items():
        shards = role.learner.shards() if role.learner else _own_share(role.network)
        steady = role.weights.steady([shard.state[0] for shard in shards])
        shards = [
            shard._replace(state=(weight, *shard.state[1:]))
            for shard, weight in zip(shards, steady, strict=True)
        ]
        found += parts(name, role.network, shards, copies=False)
    return found


def _own_share(network: "Network") -> list[Shard]:
    """The tensors of a frozen model that this rank writes: its replicas take them in turn."""
    groups = network.groups
    replica = groups.dp_rank * groups.layout.cp + groups.cp.rank()
    replicas = groups.layout.dp * groups.layout.cp
    return whole(network)[replica::replicas]


def whole(network: "Network") -> list[Shard]:
    """A model without an optimizer."""
    return [Shard(p, 0, p, (p,)) for _, p in network.parameters]


def parts(role: str, network: "Network", shards: Iterable[Shard], copies: bool) -> Iterator[Part]:
    """With `copies`, all that this rank holds. Without, only what it owns."""
    entries = {parameter: entry for entry, parameter in network.parameters}
    place = Place.of(network.groups)
    for parameter, start, _, state in shards:
        entry = entries[parameter]
        pieces = held(entry, place) if copies else owned(entry, place)
        boxes = list(cut(pieces, entry.dim, parameter.shape, start, state[0].numel()))
        for kind, tensor in zip(KINDS, state, strict=False):
            flat = tensor.detach().view(-1)
            for box in boxes:
                yield Part(role, kind, box, flat[box.span])
