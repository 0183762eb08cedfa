"""A plan as text and as JSON."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from megarl.algorithms.order import POLICY
from megarl.cluster.layout import Layout
from megarl.memory import cost
from megarl.memory.footprint import PARTS, Parts, total
from megarl.memory.hardware import GIB
from megarl.memory.host import checkpoint_bytes, engine_host, host_parts, save_staging
from megarl.memory.parameters import parameters, used_parameters
from megarl.memory.plan import Plan
from megarl.memory.setup import Setup


def layout_settings(setup: Setup) -> dict[str, Any]:
    """The config keys that set its layout."""
    layout = setup.layout
    axes = ["tp", "pp", "vpp", "cp"]
    if setup.work.spec.router:
        axes += ["ep", "etp"]
    sizes = {f"parallel.{axis}": getattr(layout, axis) for axis in axes}
    return sizes | {"rollout.tp": layout.engine_tp}


def settings(plan: Plan) -> dict[str, Any]:
    """The config keys that make a run follow this plan."""
    layout = plan.setup.layout
    values = layout_settings(plan.setup)
    if layout.engine_gpus or plan.setup.work.staleness:
        values["rollout.gpus"] = layout.engine_gpus
    return values | {f"memory.{key}": value for key, value in plan.memory_settings().items()}


def overrides(values: dict[str, Any]) -> str:
    """The values as `key=value` arguments, to paste into a shell."""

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


def _step_seconds(plan: Plan) -> float:
    """The mean over the stages."""
    return plan.elapsed / len(plan.costs)


def comparison(plans: Sequence[Plan]) -> str:
    """A sentence that compares placements, of which the first is the fastest."""
    first, *rest = (f"{_place(plan)}, {_step_seconds(plan):,.1f} s a step" for plan in plans)
    return f"The fastest placement is {first}. Next: {'; '.join(rest)}."


def placements_json(plans: Sequence[Plan]) -> list[dict[str, Any]]:
    return [
        {
            "trainer_gpus": plan.setup.layout.ranks,
            "engine_gpus": plan.setup.layout.engine_gpus,
            "step_seconds": round(_step_seconds(plan), 1),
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
    setup = plan.setup
    figures = as_json(plan)
    lines = [_headline(setup)]
    for stage in figures["stages"]:
        lines += ["", *_stage_table(setup, stage), _stage_estimate(setup, stage)]
    lines += ["", *_host_lines(setup)]
    lines.append(
        f"A checkpoint: {figures['checkpoint_gib']:.1f} GiB on disk. If the disk lags, a host "
        f"stages up to {figures['save_staging_gib']:.1f} GiB of it, but only in spare memory"
    )
    return "\n".join(lines)


def _headline(setup: Setup) -> str:
    models = ", ".join(setup.work.roles)
    if setup.work.reward_model:
        models += ", reward model"
    spec = setup.work.spec
    size = f"{parameters(spec) / 1e9:.2f}B parameters"
    if spec.router:
        size += f", {used_parameters(spec) / 1e9:.2f}B of them active"
    if POLICY in setup.work.adapters:
        size += f", with adapters of {sum(setup.work.learned(POLICY, Layout())) / 1e6:,.1f}M"
    text = (
        f"{size} ({models}) on {setup.hardware.gpus} "
        f"GPU(s) with {setup.hardware.gpu_bytes / GIB:.1f} usable GiB, as {setup.layout} "
        f"with engines at TP{setup.layout.engine_tp}"
    )
    if setup.split:
        text += f" on {setup.layout.engine_gpus} more"
    return text


def _stage_table(setup: Setup, stage: dict[str, Any]) -> list[str]:
    """A title, and a table with a row for each phase and a column for each part."""
    widths = {name: max(len(name), 5) + 2 for name in (*PARTS, "total")}
    place = "trainer, and last on an engine" if setup.split else "GPU"
    lines = [
        f"Responses of up to {stage['response_tokens']:,} tokens: packs of "
        f"{stage['tokens_per_microbatch']:,}, recompute {stage['recompute']}. "
        f"GiB on the fullest {place}:",
        f"{'':10}" + "".join(name.rjust(width) for name, width in widths.items()),
    ]
    for phase, parts in stage["gpu_gib"].items():
        line = f"{phase:10}"
        for name, width in widths.items():
            cell = f"{parts[name]:.1f}" if parts[name] else "-"
            line += cell.rjust(width)
        lines.append(line)
    return lines


def _stage_estimate(setup: Setup, stage: dict[str, Any]) -> str:
    seconds = stage["step_seconds"]
    time = f"{seconds:,.0f} s a step" if seconds >= 1 else "under 1 s a step"
    if setup.split or setup.work.staleness:
        time += (
            f" ({stage['generate_seconds']:,.0f} generating, "
            f"{stage['train_seconds']:,.0f} training)"
        )
    return (
        f"Estimate for {setup.hardware.card.name}s: {time}. "
        f"A GPU sends {stage['node_traffic_gib']:,.0f} GiB within its node and "
        f"{stage['network_traffic_gib']:,.0f} GiB beyond."
    )


def _host_lines(setup: Setup) -> list[str]:
    hardware = setup.hardware
    limit = f" of {hardware.host_bytes / GIB:.0f}" if hardware.host_bytes else ""
    fullest = max((host_parts(setup, stage) for stage in setup.work.stages), key=total)
    parts = ", ".join(f"{part} {size:.1f}" for part, size in _gib(fullest).items() if size)
    lines = [f"GiB on a host with {hardware.local} rank(s): {parts}{limit}"]
    engines_alone = total(engine_host(setup)) / GIB
    if engines_alone:
        lines.append(f"GiB on a host with engines alone: {engines_alone:.1f}{limit}")
    return lines
