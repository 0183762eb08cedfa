"""A plan as text and as JSON."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from megarl.cluster.layout import Layout
from megarl.memory import cost, footprint
from megarl.memory.footprint import PARTS, Parts, checkpoint_bytes, parameters, save_staging, total
from megarl.memory.hardware import GIB
from megarl.memory.plan import Plan


def layout_settings(layout: Layout) -> dict[str, Any]:
    sizes = {f"parallel.{axis}": getattr(layout, axis) for axis in ("tp", "pp", "vpp", "cp")}
    return sizes | {"rollout.tp": layout.engine_tp}


def settings(plan: Plan) -> dict[str, Any]:
    memory = {f"memory.{key}": value for key, value in plan.memory_settings().items()}
    layout = plan.setup.layout
    placed = (
        {"rollout.gpus": layout.engine_gpus}
        if layout.engine_gpus or plan.setup.work.staleness
        else {}
    )
    return layout_settings(layout) | placed | memory


def overrides(values: dict[str, Any]) -> str:
    """To paste into a shell."""

    def text(value: Any) -> str:
        return json.dumps(value, separators=(",", ":")).replace('"', "")

    return " ".join(shlex.quote(f"{key}={text(value)}") for key, value in values.items())


def _gib(parts: Parts) -> Parts:
    return {part: round(size / GIB, 3) for part, size in (parts | {"total": total(parts)}).items()}


def _place(plan: Plan) -> str:
    layout = plan.setup.layout
    if not layout.engine_gpus:
        return "colocated"
    return f"{layout.ranks} training + {layout.engine_gpus} generating"


def comparison(plans: Sequence[Plan]) -> str:
    first, *rest = (f"{_place(p)}, {p.elapsed / len(p.costs):,.1f} s a step" for p in plans)
    return f"The fastest placement is {first}. Next: {'; '.join(rest)}."


def placements_json(plans: Sequence[Plan]) -> list[dict[str, Any]]:
    return [
        {
            "trainer_gpus": plan.setup.layout.ranks,
            "engine_gpus": plan.setup.layout.engine_gpus,
            "step_seconds": round(plan.elapsed / len(plan.costs), 1),
        }
        for plan in plans
    ]


def as_json(plan: Plan) -> dict[str, Any]:
    work = plan.setup.work
    stages = zip(work.stages, plan.packings, plan.gpu, plan.costs, plan.training, strict=True)
    return {
        "fits": plan.fits,
        "gpu_peak_gib": round(total(plan.peak[1]) / GIB, 3),
        "host_peak_gib": round(total(plan.host) / GIB, 3),
        "settings": settings(plan),
        "host_gib": _gib(plan.host),
        "checkpoint_gib": round(checkpoint_bytes(work) / GIB, 3),
        "save_staging_gib": round(save_staging(plan.setup) / GIB, 3),
        "stages": [
            {
                "response_tokens": stage.tokens,
                "tokens_per_microbatch": packing.tokens,
                "recompute": packing.recompute,
                "gpu_gib": {phase: _gib(parts) for phase, parts in phases.items()},
                "step_seconds": round(step.seconds, 1),
                "generate_seconds": round(cost.generation(plan.setup, stage).seconds, 1),
                "train_seconds": round(training.seconds, 1),
                "node_traffic_gib": round(step.node / GIB, 1),
                "network_traffic_gib": round(step.network / GIB, 1),
            }
            for stage, packing, phases, step, training in stages
        ],
    }


def as_text(plan: Plan) -> str:
    setup, found = plan.setup, as_json(plan)
    work, hardware = setup.work, setup.hardware
    models = ", ".join(work.roles)
    lines = [
        f"{parameters(work.spec) / 1e9:.2f}B parameters ({models}) on {hardware.gpus} "
        f"GPU(s) with {hardware.gpu_bytes / GIB:.1f} usable GiB, as {setup.layout} "
        f"with engines at TP{setup.layout.engine_tp}"
        + f" on {setup.layout.engine_gpus} more"
        * setup.split
    ]
    columns = [*PARTS, "total"]
    for stage in found["stages"]:
        lines += [
            "",
            f"Responses of up to {stage['response_tokens']:,} tokens: packs of "
            f"{stage['tokens_per_microbatch']:,}, recompute {stage['recompute']}. "
            f"GiB on the fullest {'trainer, and last on an engine' if setup.split else 'GPU'}:",
            f"{'':10}" + "".join(f"{name:>{max(len(name), 5) + 2}}" for name in columns),
        ]
        for phase, parts in stage["gpu_gib"].items():
            cells = (
                (f"{parts[c]:.1f}" if parts[c] else "-").rjust(max(len(c), 5) + 2) for c in columns
            )
            lines.append(f"{phase:10}" + "".join(cells))
        sides = " ({generate_seconds:,.0f} generating, {train_seconds:,.0f} training)"
        sides = sides.format(**stage) if setup.split or work.staleness else ""
        lines.append(
            f"Estimate for {hardware.card.name}s: {stage['step_seconds']:,.0f} s a step{sides}. "
            f"A GPU sends {stage['node_traffic_gib']:,.0f} GiB within its node and "
            f"{stage['network_traffic_gib']:,.0f} GiB beyond."
        )
    own = max((footprint.host_parts(setup, stage) for stage in work.stages), key=total)
    host = ", ".join(f"{part} {size:.1f}" for part, size in _gib(own).items() if size)
    apart = total(footprint.engine_host(setup)) / GIB
    limit = f" of {hardware.host_bytes / GIB:.0f}" if hardware.host_bytes else ""
    return "\n".join(
        [
            *lines,
            "",
            f"GiB on a host with {hardware.local} rank(s): {host}{limit}",
            *[f"GiB on a host with engines alone: {apart:.1f}{limit}"] * bool(apart),
            f"A checkpoint: {found['checkpoint_gib']:.1f} GiB on disk. If the disk lags, a host "
            f"stages up to {found['save_staging_gib']:.1f} GiB of it, but only in spare memory",
        ]
    )
