"""What a checkpoint holds of the models, and this rank's share of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from megarl.checkpoint.boxes import Box, cut, cut_stack
from megarl.checkpoint.tensors import StoredRole
from megarl.models.ownership import Piece, Place, owned
from megarl.models.table import Entry, buffer_names, shapes_in
from megarl.training.host_adam import Shard
from megarl.training.role import Role

if TYPE_CHECKING:  # Megatron may be imported only once it is patched
    from megarl.training.network import Network


class Part(NamedTuple):
    """A box of a checkpoint's tensor, and the live elements that it is saved from or loaded to."""

    role: str
    kind: str
    box: Box
    tensor: Tensor  # flat


def stored_form(role: Role) -> StoredRole:
    """What a checkpoint's index says of a role. Trained weights are stored as their masters."""
    shapes = shapes_in(role.network.table)
    trained_in = str(role.network.dtype).removeprefix("torch.")
    if role.learner:
        frozen = role.network.frozen_tower
        return StoredRole(shapes, "float32", trained_in, role.learner.adam_steps, frozen)
    # Buffers have another dtype, and stay as the model's own files have them.
    for name in buffer_names(role.network.spec):
        shapes.pop(name, None)
    return StoredRole(shapes, trained_in, trained_in, adam_steps=0)


def parts_to_write(roles: Mapping[str, Role]) -> list[Part]:
    """This rank's share of a save. Over all ranks, the shares hold each element once.

    The tensors stay readable whatever is offloaded.
    """
    parts: list[Part] = []
    for name, role in roles.items():
        shards = _shards_to_write(role)
        steady_weights = role.weights.steady([shard.state[0] for shard in shards])
        steady_shards = [
            shard._replace(state=(weight, *shard.state[1:]))
            for shard, weight in zip(shards, steady_weights, strict=True)
        ]
        parts += shard_parts(name, role.network, steady_shards, owned, stored_form(role))
    return parts


def _shards_to_write(role: Role) -> list[Shard]:
    if role.learner:
        return role.learner.shards() + _in_turn(role.learner.frozen_shards(), role.network)
    return _in_turn(frozen_shards(role.network), role.network)


def _in_turn(shards: list[Shard], network: "Network") -> list[Shard]:
    """This rank's part of whole parameters: the ranks that hold the same ones take them in turn."""
    groups = network.groups
    stacks = {parameter for entry, parameter in network.parameters if entry.stack}
    dense = [shard for shard in shards if shard.parameter not in stacks]
    experts = [shard for shard in shards if shard.parameter in stacks]
    replica = groups.dp_rank * groups.layout.cp + groups.cp.rank()
    replicas = groups.layout.dp * groups.layout.cp
    return dense[replica::replicas] + experts[groups.expert_dp.rank() :: groups.expert_dp.size()]


def frozen_shards(network: "Network") -> list[Shard]:
    """The parameters of a model without an optimizer, each as a shard that spans all of it."""
    return [
        Shard(parameter, start=0, weight=parameter, state=(parameter,))
        for entry, parameter in network.parameters
        if not entry.buffer
    ]


def shard_parts(
    role: str,
    network: "Network",
    shards: Iterable[Shard],
    pieces_of: Callable[[Entry, Place], list[Piece]],
    stored: StoredRole,
) -> Iterator[Part]:
    """Cuts shards and their moments into parts. `pieces_of` is `held` to load, `owned` to save."""
    entries = {parameter: entry for entry, parameter in network.parameters}
    place = Place.of(network.groups)
    for shard in shards:
        entry = entries[shard.parameter]
        pieces = pieces_of(entry, place)
        length = shard.state[0].numel()
        shape = shard.parameter.shape
        if entry.stack:
            boxes = list(cut_stack(pieces, entry.dim, entry.stack, shape, shard.start, length))
        else:
            boxes = list(cut(pieces, entry.dim, shape, shard.start, length))
        kinds = stored.kinds(next(iter(entry.shapes)))
        for kind, tensor in zip(kinds, shard.state, strict=False):
            flat = tensor.detach().view(-1)
            for box in boxes:
                yield Part(role, kind, box, flat[box.span])
