"""How ranks divide a model: checked by arithmetic, before anything loads."""

import math
from dataclasses import dataclass, replace
from itertools import product

from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.spec import ModelSpec


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    engine_tp: int = 1

    @classmethod
    def of(cls, config: Config, ranks: int) -> "Layout":
        p = config.parallel
        split = p.tp > 1 and p.sequence_parallel is not False
        return cls(ranks, p.tp, p.pp, p.vpp, p.cp, split, config.rollout.tp)

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    def layers_by_chunk(self, layers: int) -> list[int]:
        """In the order of the forward pass. The last chunk has the head, so it gets no spare."""
        even, spare = divmod(layers, self.pp * self.vpp)
        return [even + (chunk < spare) for chunk in range(self.pp * self.vpp)]

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "CP": self.cp}
        named = [f"{axis}{size}" for axis, size in sizes.items() if size > 1]
        return " ".join([*named, *["SP"] * self.sequence_parallel, f"DP{self.dp}"])


def check_layout(layout: Layout, spec: ModelSpec) -> None:
    """Refuses an impossible layout, and names the nearest that work."""
    if problem := _trainer_problem(layout, spec):
        sizes = [n for n in range(1, layout.ranks + 1) if layout.ranks % n == 0]
        others = [
            replace(layout, tp=tp, pp=pp, cp=cp, vpp=vpp)
            for tp, pp, cp in product(sizes, repeat=3)
            for vpp in range(1, (layout.vpp if pp > 1 else 1) + 1)
        ]
        working = [other for other in others if not _trainer_problem(other, spec)]
        nearest = sorted(working, key=lambda other: _distance(layout, other))[:3]
        tries = "".join(f"\n  {_overrides(layout, other)}" for other in nearest)
        raise InputError(f"{problem} On {layout.ranks} rank(s), these work:{tries}")
    if problem := _engine_problem(layout.engine_tp, layout.ranks, spec):
        sizes = [
            n for n in range(1, layout.ranks + 1) if not _engine_problem(n, layout.ranks, spec)
        ]
        raise InputError(f"{problem} Set rollout.tp to {' or '.join(map(str, sizes))}.")


def _trainer_problem(layout: Layout, spec: ModelSpec) -> str | None:
    tp, replica = layout.tp, layout.tp * layout.pp * layout.cp
    if problem := _split_problem(tp, spec):
        return f"parallel.tp={tp} {problem}."
    if (spec.heads + 2 * spec.kv_heads) * spec.head_dim % tp:
        return f"parallel.tp={tp} can't split this model's QKV projection evenly."
    if (tp - 1) * math.ceil(spec.vocab / tp) >= spec.vocab:
        return f"parallel.tp={tp} leaves a rank with none of the {spec.vocab} vocabulary rows."
    if layout.cp > spec.heads // tp:
        return (
            f"parallel.cp={layout.cp} needs an attention head for each rank, "
            f"and at parallel.tp={tp} there are {spec.heads // tp}."
        )
    if layout.pp * layout.vpp > spec.layers:
        return (
            f"parallel.pp={layout.pp} with parallel.vpp={layout.vpp} needs "
            f"{layout.pp * layout.vpp} layers, and this model has {spec.layers}."
        )
    if layout.ranks % replica:
        return (
            f"parallel.tp x pp x cp is {replica}, so the number of ranks (--nproc) "
            f"must be a multiple of {replica}."
        )
    return None


def _engine_problem(tp: int, ranks: int, spec: ModelSpec) -> str | None:
    if ranks % tp:
        return f"rollout.tp={tp} must divide the number of ranks, {ranks}."
    if problem := _split_problem(tp, spec):
        return f"rollout.tp={tp} {problem}."
    if (spec.vocab + -spec.vocab % 64) % tp:  # vLLM pads to 64 rows, whatever its TP size
        return f"rollout.tp={tp} can't split this model's vocabulary of {spec.vocab}."
    return None


def _split_problem(tp: int, spec: ModelSpec) -> str | None:
    if spec.heads % tp:
        return f"can't split this model's {spec.heads} attention heads"
    if spec.kv_heads % tp and tp % spec.kv_heads:
        return f"can neither split nor copy this model's {spec.kv_heads} KV heads evenly"
    if spec.ffn % tp:
        return f"can't split this model's MLP width of {spec.ffn}"
    return None


def _distance(a: Layout, b: Layout) -> float:
    """Keeping the ranks that share a sample counts too: they were likely chosen for memory."""
    ratios = [a.tp / b.tp, a.pp / b.pp, a.cp / b.cp]
    return sum(abs(math.log(r)) for r in [*ratios, a.vpp / b.vpp, math.prod(ratios)])


def _overrides(old: Layout, new: Layout) -> str:
    axes = [axis for axis in ("tp", "pp", "vpp", "cp") if getattr(old, axis) != getattr(new, axis)]
    return " ".join(f"parallel.{axis}={getattr(new, axis)}" for axis in axes)
