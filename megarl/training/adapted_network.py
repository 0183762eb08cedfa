"""A network whose own parameters are adapters, on a frozen base that others may share."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.models.adapted import Adapted, follow_adapter
from megarl.models.adapters import A, adapter_table, factor_entries, is_router
from megarl.models.backend import Backend
from megarl.models.entry import Entry, Shape, Weight
from megarl.models.gpt import Trunk
from megarl.models.ownership import Place, held, in_shard, in_tensor
from megarl.models.peft_folder import Start
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights
from megarl.training.network import Network
from megarl.training.offload import BorrowedWeights, Weights
from megarl.training.routes import Routes


class Base:
    """A loaded model that never changes."""

    def __init__(
        self,
        spec: ModelSpec,
        files: StoredWeights,
        backend: Backend,
        groups: ProcessGroups,
        temperature: float,
    ) -> None:
        # Other linear layers hide their inputs. Transformer Engine's attention stays in use.
        backend = replace(backend, name="torch", fused_mlp=False)
        self.network = Network(spec, files, backend, groups, temperature)
        self.weights: Weights | None = None  # placed by its first user
        for chunk in self.network.chunks:
            chunk.requires_grad_(False)
            if chunk.pre_process:
                chunk.embedding.register_forward_hook(_begin_graph)


def _begin_graph(_module: torch.nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """Without this, autograd would see nothing that needs a backward pass."""
    return output.detach().requires_grad_(torch.is_grad_enabled())


@dataclass(frozen=True, eq=False)
class _MergedShard:
    """A weight that is brought to the device and merged whenever it is asked for."""

    base: Tensor
    device: torch.device
    adapted: Adapted | None

    def detach(self) -> Tensor:
        base = self.base.detach().to(self.device, non_blocking=True)
        return self.adapted.merged(base) if self.adapted else base


class AdaptedNetwork(Network):
    """It runs the base's own modules, so networks on one base must take turns.

    Its `parameters` are the adapters' factors and any value head. So those are all that an
    optimizer, a checkpoint or a copy sees.
    """

    backward_passes = 1

    def __init__(self, base: Base, spec: ModelSpec, start: Start, seed: int) -> None:
        """`spec` is the base's, or its critic's. The parameters are 0 until `load`."""
        vars(self).update(vars(base.network))
        self.spec = spec
        self.base = base
        self.adapters = start.adapters
        self.routes = Routes(spec, self.groups, self.upload) if spec.router else None
        self.table = adapter_table(spec, self.groups.layout, start.adapters)
        self.parameters = []
        self._start = start
        self._seed = seed
        self._adapted: dict[Tensor, Adapted] = {}  # by the base's parameter
        self._partial: list[Tensor] = []  # whose gradient is a sum over TP or ETP ranks
        self.chunks = [self._adapt(chunk) for chunk in base.network.chunks]

    def _adapt(self, shared: Trunk) -> Trunk:
        """A chunk with the same modules, and with parameters of its own beside them."""
        chunk = copy.copy(shared)
        chunk._modules = dict(shared._modules)
        chunk.adapters = torch.nn.ParameterList()
        entries = {parameter: entry for entry, parameter in self.base.network.parameters}
        for module in shared.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if adapted := self._new_adapter(entries[parameter], parameter):
                    follow_adapter(module, name, parameter)
                    chunk.adapters.extend([adapted.a, adapted.b])
        if self.spec.values:
            chunk.share_embeddings_and_output_weights = False
        if self.spec.values and chunk.post_process:
            head = torch.nn.Linear(self.spec.hidden, 1, device=self.device, dtype=self.dtype)
            chunk.output_layer = head
            self.parameters += zip(self.table[-2:], head.parameters(), strict=True)
        return chunk

    def _new_adapter(self, entry: Entry, parameter: Tensor) -> Adapted | None:
        entries = factor_entries(entry, self.adapters)
        if entries is None:
            return None
        place = Place.of(self.groups)
        adapted = Adapted(parameter, entries, self.adapters[_module_of(entries[0])].scale, place)
        self._adapted[parameter] = adapted
        has_some_tokens = getattr(parameter, "sequence_parallel", False)
        for own, factor in zip(entries, (adapted.a, adapted.b), strict=True):
            self.parameters.append((own, factor))
            is_whole = own.shard_length is None
            if is_whole and (entry.shard_length or has_some_tokens):
                self._partial.append(factor)
            # Megatron's marks: who sums the gradient, and which copy counts in its norm.
            rank = place.etp_rank if entry.stack else place.tp_rank
            vars(factor).update(
                allreduce=not entry.stack, tensor_model_parallel=True, shared=is_whole and rank > 0
            )
        return adapted

    def freeze_routers(self) -> None:
        for entry, parameter in self.parameters:
            if is_router(_module_of(entry)):
                parameter.requires_grad_(False)

    def load(self) -> None:
        self.fill(self._starting_tensor)

    def _starting_tensor(self, name: str, shape: Shape) -> Tensor:
        if name in self._start.readers:
            return self._start.readers[name]()
        return random_factor(name, shape, self._seed) if name.endswith(A) else torch.zeros(shape)

    @torch.no_grad()
    def fill(self, whole_tensor: Callable[[str, Shape], Tensor]) -> None:
        """Sets the parameters from whole tensors, which it asks for by name and shape."""
        for entry, parameter in self.parameters:
            tensors = {name: whole_tensor(name, shape) for name, shape in entry.shapes.items()}
            parameter.zero_()  # padding
            for piece in held(entry, Place.of(self.groups)):
                values = tensors[piece.name][in_tensor(entry, piece)]
                parameter[in_shard(entry, piece)].copy_(values)

    def place_weights(self, offloaded: bool) -> Weights:
        """The base comes and goes with its first user. Adapters stay on the device."""
        base = self.base
        if base.weights:
            return BorrowedWeights(base.weights, self.device)
        frozen = (parameter for _, parameter in base.network.parameters)
        base.weights = Weights(frozen, offloaded, self.device, constant=True)
        return base.weights

    def model_shards(self) -> Sequence[tuple[Entry, Weight]]:
        """An offloaded base is read from the host, so it needn't fit beside the engine's copy."""
        assert self.base.weights is not None
        entries, parameters = zip(*self.base.network.parameters, strict=True)
        sources = self.base.weights.steady(parameters)
        return [
            (entry, _MergedShard(source.view(shard.shape), self.device, self._adapted.get(shard)))
            for entry, shard, source in zip(entries, parameters, sources, strict=True)
        ]

    def sum_partial_gradients(self) -> None:
        factors: list[Any] = [factor for factor in self._partial if factor.requires_grad]
        for group, is_dense in ((self.groups.tp, True), (self.groups.etp, False)):
            gradients = [each.main_grad for each in factors if each.allreduce == is_dense]
            if not gradients or group.size() == 1:
                continue
            total = torch.cat([gradient.view(-1) for gradient in gradients])
            torch.distributed.all_reduce(total, group=group)
            sizes = [gradient.numel() for gradient in gradients]
            for gradient, summed in zip(gradients, total.split(sizes), strict=True):
                gradient.view(-1).copy_(summed)

    def run(self, *arguments: Any, **options: Any) -> None:
        self.set_recompute(self.recompute)
        for _, parameter in self.base.network.parameters:
            if hasattr(parameter, "adapted"):
                parameter.adapted = self._adapted.get(parameter)
        super().run(*arguments, **options)


def _module_of(factor: Entry) -> str:
    """The first, if several modules share the parameter."""
    return next(iter(factor.shapes)).rpartition(".")[0]


def random_factor(name: str, shape: Shape, seed: int) -> Tensor:
    """Uniform within 1 / sqrt(columns), as PEFT starts A. It is the same in every layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
