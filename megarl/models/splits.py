"""Which layouts can split a model: checked by arithmetic, before anything loads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.models.entry import shard_length
from megarl.models.spec import ModelSpec

_AXES = ("tp", "pp", "vpp", "cp", "ep", "etp")


def check_layout(layout: Layout, spec: ModelSpec) -> None:
    """Refuses an impossible layout, and names the nearest that work."""
    problem = _trainer_problem(layout, spec)
    if problem:
        working = [other for other in _alternatives(layout) if not _trainer_problem(other, spec)]
        nearest = sorted(working, key=lambda other: _distance(layout, other))[:3]
        tries = "".join(f"\n  {_overrides(layout, other)}" for other in nearest)
        raise InputError(f"{problem} On {layout.ranks} rank(s), these work:{tries}")
    if layout.engine_ep and spec.router is None:
        raise InputError(f"rollout.expert_parallel: a {spec.family} model has no experts.")
    ranks = layout.engine_ranks
    problem = _engine_problem(layout.engine_tp, layout, spec)
    if problem:
        sizes = [n for n in range(1, ranks + 1) if not _engine_problem(n, layout, spec)]
        raise InputError(f"{problem} Set rollout.tp to {' or '.join(map(str, sizes))}.")


def layout_for(spec: ModelSpec, layout: Layout) -> Layout:
    """The layout as a model beside the actor takes it: with no engine, and perhaps no experts."""
    layout = replace(layout, engine_tp=1, engine_ep=False)
    return layout if spec.router else replace(layout, ep=1, etp=1)


def _alternatives(layout: Layout) -> Iterator[Layout]:
    """Other layouts of the same ranks. EP and ETP only shrink, since experts may be absent."""
    sizes = [n for n in range(1, layout.ranks + 1) if layout.ranks % n == 0]
    eps = [ep for ep in sizes if ep <= layout.ep]
    etps = [etp for etp in sizes if etp <= layout.etp]
    for tp, pp, cp, ep, etp in product(sizes, sizes, sizes, eps, etps):
        most_vpp = layout.vpp if pp > 1 else 1
        for vpp in range(1, most_vpp + 1):
            yield replace(layout, tp=tp, pp=pp, cp=cp, vpp=vpp, ep=ep, etp=etp)


def layout_works(layout: Layout, spec: ModelSpec) -> bool:
    if layout.vpp > layout.pp == 1:
        return False
    return not (_trainer_problem(layout, spec) or _engine_problem(layout.engine_tp, layout, spec))


def _trainer_problem(layout: Layout, spec: ModelSpec) -> str | None:
    tp = layout.tp
    problem = _split_problem(tp, spec)
    if problem:
        return f"parallel.tp={tp} {problem}."
    if (tp - 1) * shard_length(spec.vocab, tp) >= spec.vocab:
        return f"parallel.tp={tp} leaves a rank with none of the {spec.vocab} vocabulary rows."
    for block in spec.block_counts:
        problem = block.layout_problem(layout)
        if problem:
            return problem
    if layout.pp * layout.vpp > spec.layers:
        return (
            f"parallel.pp={layout.pp} with parallel.vpp={layout.vpp} needs "
            f"{layout.pp * layout.vpp} layers, and this model has {spec.layers}."
        )
    if spec.tower and spec.tower.deep_layers > layout.layers_by_chunk(spec.layers)[0]:
        return (
            f"This model's tower feeds its first {spec.tower.deep_layers} layers, which must all "
            "be in the first pipeline chunk."
        )
    replica = tp * layout.pp * layout.cp
    if layout.ranks % replica:
        return (
            f"parallel.tp x pp x cp is {replica}, so the number of ranks (--nproc) "
            f"must be a multiple of {replica}."
        )
    if layout.exchanges_tokens and spec.router is None:
        return f"parallel.ep and parallel.etp split experts, and a {spec.family} model has none."
    expert_replica = layout.ep * layout.etp * layout.pp
    if layout.ranks % expert_replica:
        return (
            f"parallel.ep x etp x pp is {expert_replica}, so the number of ranks (--nproc) "
            f"must be a multiple of {expert_replica}."
        )
    return None


def _engine_problem(tp: int, layout: Layout, spec: ModelSpec) -> str | None:
    ranks = layout.engine_ranks
    if ranks % tp:
        return f"rollout.tp={tp} must divide the number of ranks, {ranks}."
    problem = _split_problem(tp, spec)
    if problem:
        return f"rollout.tp={tp} {problem}."
    if (spec.vocab + -spec.vocab % 64) % tp:  # vLLM pads to 64 rows, whatever its TP size
        return f"rollout.tp={tp} can't split this model's vocabulary of {spec.vocab}."
    if spec.family == "gpt_oss" and tp > spec.kv_heads:  # vLLM's class can't copy one
        return f"rollout.tp={tp} can't split this model's {spec.kv_heads} KV heads."
    if spec.router and layout.engine_ep and spec.router.experts % tp:
        return f"rollout.tp={tp} can't share out this model's {spec.router.experts} experts."
    if spec.router and not layout.engine_ep and spec.expert_ffn % tp:
        return f"rollout.tp={tp} can't slice this model's experts, of width {spec.expert_ffn}."
    return None


def _split_problem(tp: int, spec: ModelSpec) -> str | None:
    for block in spec.block_counts:
        problem = block.split_problem(tp)
        if problem:
            return problem
    return None


def _distance(a: Layout, b: Layout) -> float:
    """Keeping the ranks that share a sample counts too: they were likely chosen for memory."""
    ratios = [a.tp / b.tp, a.pp / b.pp, a.cp / b.cp]
    others = [a.vpp / b.vpp, a.ep / b.ep, a.etp / b.etp]
    return sum(abs(math.log(r)) for r in [*ratios, *others, math.prod(ratios)])


def _overrides(old: Layout, new: Layout) -> str:
    axes = [axis for axis in _AXES if getattr(old, axis) != getattr(new, axis)]
    return " ".join(f"parallel.{axis}={getattr(new, axis)}" for axis in axes)
