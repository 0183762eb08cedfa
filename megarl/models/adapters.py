"""Which matrices have low-rank adapters, and the adapters' own entries beside the weight table.

An adapter belongs to a *module*, which has transformers' name. Its matrix is W + scale * B @ A.
As in transformers, a layer's experts are two modules, whose tensors have a first dimension for
the experts: `gate_up_proj` and `down_proj`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.config.lora import Lora
from megarl.errors import InputError
from megarl.models.entry import PADDING, Entry, Run, Shape
from megarl.models.spec import ModelSpec
from megarl.models.table import weight_table

A = ".lora_A"  # after a module's name: [rank, inputs]
B = ".lora_B"  # [outputs, rank]
_EXPERT_MODULES = {"gate_and_up": "gate_up_proj", "down": "down_proj"}
_ROUTERS = ("gate", "router")  # the last parts of their modules' names
_GATES = (*_ROUTERS, "shared_expert_gate")


class Adapter(NamedTuple):
    """Checkpoints hold it as a list."""

    rank: int
    scale: float


Adapters = Mapping[str, Adapter]  # by module


class Site(NamedTuple):
    """Where a tensor of the model's files lies in the matrix of its module."""

    module: str
    first_row: int = 0
    expert: int | None = None  # None: it has all experts, or none


def is_router(module: str) -> bool:
    return module.rpartition(".")[2] in _ROUTERS


def _is_projection(module: str) -> bool:
    return "proj" in module.rpartition(".")[2]


def _dense_module(tensor: str) -> str:
    """transformers renames Mixtral's and Granite's routers as it loads them."""
    module = tensor.removesuffix(".weight").removesuffix(".layer")
    return module.replace(".block_sparse_moe.gate", ".mlp.gate")


def _run_sites(entry: Entry) -> dict[str, Site]:
    """The site of each of an entry's runs, by name. Empty if it can have no adapter."""
    names = dict.fromkeys(run.name for run in entry.runs if run.name != PADDING)
    if not entry.parameter.startswith("decoder.layers."):
        return {}
    if entry.stack is None:
        modules = {name: _dense_module(name) for name in names if name.endswith(".weight")}
        return {
            name: Site(module)
            for name, module in modules.items()
            if _is_projection(module) or module.rpartition(".")[2] in _GATES
        }
    matrix = _EXPERT_MODULES.get(entry.parameter.rpartition(".")[2])
    if matrix is None:
        return {}
    *layer, block = entry.runs[0].name.split(".")[:4]
    module = ".".join([*layer, block if entry.stack.fused else "mlp", "experts", matrix])
    rows = entry.shapes[entry.runs[0].name.format(expert=0)][-2]
    return {name: Site(module, index * rows) for index, name in enumerate(names)}


def _sites_of(entry: Entry) -> Iterator[tuple[str, Site]]:
    for name, site in _run_sites(entry).items():
        if entry.stack is None or entry.stack.fused:
            yield name, site
        else:
            for expert in range(entry.stack.experts):
                yield name.format(expert=expert), site._replace(expert=expert)


def sites(spec: ModelSpec) -> dict[str, Site]:
    """The site of each tensor that can be adapted."""
    return dict(pair for entry in weight_table(spec, Layout()) for pair in _sites_of(entry))


def _matrices_of(entry: Entry) -> dict[str, Shape]:
    shapes = {}
    experts = (entry.stack.experts,) if entry.stack else ()
    for name, site in _run_sites(entry).items():
        rows, columns = entry.shapes[name.format(expert=0)][-2:]
        shapes[site.module] = (*experts, site.first_row + rows, columns)
    return shapes


def matrices(spec: ModelSpec) -> dict[str, Shape]:
    """The shape of each module that can be adapted: projections, routers and other gates."""
    table = weight_table(spec, Layout())
    return {module: shape for entry in table for module, shape in _matrices_of(entry).items()}


def choose_adapters(settings: Lora, spec: ModelSpec, key: str = "model.lora") -> Adapters:
    """New adapters for the modules that `targets` names."""
    adapter = Adapter(settings.rank, (settings.alpha or settings.rank) / settings.rank)
    if settings.targets == "all":
        return dict.fromkeys(filter(_is_projection, matrices(spec)), adapter)
    # An expert's or a router's matrix also goes by its name in the files.
    names = {
        (name, site.module)
        for tensor, site in sites(spec).items()
        for name in (tensor.removesuffix(".weight"), site.module)
    }
    chosen = set()
    for target in settings.targets:
        found = {module for name, module in names if f".{name}".endswith(f".{target}")}
        if not found:
            known = ", ".join(sorted({name.rpartition(".")[2] for name, _ in names}))
            raise InputError(f"{key}.targets: {target} can't be adapted. Choose from {known}.")
        chosen |= found
    return {module: adapter for module in matrices(spec) if module in chosen}


def trained_layers(adapters: Adapters, freezes_routers: bool = False) -> set[int]:
    """The layers in which an adapter trains."""
    trained = (module for module in adapters if not (freezes_routers and is_router(module)))
    return {int(module.split(".")[2]) for module in trained}


def idle_stages(trained: set[int], spec: ModelSpec, layout: Layout) -> list[range]:
    """The parts of the pipeline that have none of the `trained_layers`."""
    return [layers for layers in layout.layer_ranges(spec.layers) if trained.isdisjoint(layers)]


def check_stages(trained: set[int], spec: ModelSpec, layout: Layout) -> None:
    """Refuses a layout that has `idle_stages`."""
    idle = idle_stages(trained, spec, layout)
    if idle:
        raise InputError(
            f"No adapter trains in layers {idle[0][0]} to {idle[0][-1]}, which make a pipeline "
            "stage. Lower parallel.pp or parallel.vpp, or adapt more layers."
        )


def factor_entries(entry: Entry, adapters: Adapters) -> tuple[Entry, Entry] | None:
    """The parameters A and B that adapt a parameter, or None.

    The factor that has the parameter's split dimension is split alike, and the other is whole.
    Modules that share a parameter have their A's one below the other. B has the parameter's rows,
    and those of a module without an adapter are padding.
    """
    shapes = {module: shape for module, shape in _matrices_of(entry).items() if module in adapters}
    if not shapes:
        return None
    first, *others = shapes
    for other in others:
        if adapters[other] != adapters[first]:
            raise InputError(
                f"The adapters of {first} and {other} differ in rank or alpha, and the trainer "
                "computes the two as one matrix. Use adapters that agree there."
            )
    rank = adapters[first].rank
    run_sites = _run_sites(entry)

    def split_runs(factor: str) -> list[Run]:
        runs = []
        for run in entry.runs:
            site = run_sites.get(run.name)
            if site and site.module in shapes:
                runs.append(Run(site.module + factor, site.first_row + run.start, run.length))
            else:
                runs.append(Run(PADDING, 0, run.length))
        return runs

    stack = entry.stack._replace(fused=True) if entry.stack else None
    a_shapes = {module + A: (*shape[:-2], rank, shape[-1]) for module, shape in shapes.items()}
    b_shapes = {module + B: (*shape[:-1], rank) for module, shape in shapes.items()}
    a_runs = [Run(name, 0, rank) for name in a_shapes]
    b_runs = [Run(name, 0, shape[-2]) for name, shape in b_shapes.items()]
    a = Entry(entry.parameter + A, a_shapes, a_runs, 0, None, stack=stack)
    b = Entry(entry.parameter + B, b_shapes, b_runs, 0, None, stack=stack)
    if entry.dim == 0:
        return a, replace(b, runs=split_runs(B), shard_length=entry.shard_length)
    return replace(a, runs=split_runs(A), dim=1, shard_length=entry.shard_length), b


def adapter_table(spec: ModelSpec, layout: Layout, adapters: Adapters) -> list[Entry]:
    """The entries of all that trains with adapters: their factors, and any value head."""
    table = []
    for entry in weight_table(spec, layout):
        if spec.values and entry.parameter.startswith("output_layer."):
            table.append(entry)
        table += factor_entries(entry, adapters) or ()
    return table


def shard_shape(entry: Entry) -> Shape:
    """Of a factor's parameter on one rank."""
    shape = list(next(iter(entry.shapes.values()))[-2:])
    shape[entry.dim] = entry.shard_length or sum(run.length for run in entry.runs)
    return (entry.stack.local, *shape) if entry.stack else tuple(shape)
