"""Explains a plan that doesn't fit: what is too large, and which changes would be enough."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megarl.config.memory import Memory
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB, USABLE, Hardware
from megarl.memory.layouts import open_layouts
from megarl.memory.plan import Plan, choose, leanest
from megarl.memory.report import layout_settings, overrides
from megarl.memory.workload import Workload

_GPU_MULTIPLES = (2, 4, 8, 16)
_CARD_GIB = (24, 40, 48, 80, 96, 141, 180)
_HOST_GIB = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
_LORA_RANK = 32
_RESPONSE_EIGHTHS = (6, 4, 2, 1)  # of the longest response, to try in its place


def refusal(plan: Plan, fixed: dict[str, int]) -> str:
    """The message for a plan that doesn't fit. `fixed` are the parallel sizes that the user set."""
    same_maths = [
        *_automatic_settings(plan, fixed),
        *_other_layouts(plan, fixed),
        *_more_gpus(plan, fixed),
        *_more_memory(plan, fixed),
    ]
    other_maths = [
        *_adapters(plan, fixed),
        *_simpler_algorithms(plan, fixed),
        *_shorter_responses(plan, fixed),
    ]

    lines = [_diagnose(plan)]
    if same_maths:
        lines.append("Any one of these fits, and keeps the maths:")
        lines += [f"  {change}" for change in same_maths]
    if other_maths:
        lines.append("These fit too, but change what is learned:")
        lines += [f"  {change}" for change in other_maths]
    if not same_maths and not other_maths:
        lines.append("No single change is enough. Use a smaller model, or far more hardware.")
    return "\n".join(lines)


def _diagnose(plan: Plan) -> str:
    """Says which memory is too small, and what takes most of it."""
    setup = plan.setup
    if plan.gpu_load > 1:
        phase, parts = plan.peak
        room = setup.room
        who = "An engine" if phase == "engine" else f"The {phase} phase"
        need = f"{who} needs {total(parts) / GIB:.1f} GiB of a GPU"
    else:
        parts = plan.host
        room = setup.hardware.host_bytes or 0
        need = f"With enough offloaded to fit the GPUs, a host needs {total(parts) / GIB:.1f} GiB"
    largest = max(parts, key=lambda part: parts[part])
    text = (
        f"{need}, and may use {room / GIB:.1f}. "
        f"Its largest part is {largest}, at {parts[largest] / GIB:.1f} GiB."
    )
    if setup.work.config.rollout.keep_kv_cache and not setup.split:
        text += " With rollout.keep_kv_cache, the engine can't sleep while the actor trains."
    return text


def _fits(work: Workload, hardware: Hardware, fixed: dict[str, int]) -> bool:
    layouts = open_layouts(work, hardware, fixed)
    return bool(layouts) and leanest(work, hardware, layouts).fits


def _changed(work: Workload, **sections: dict[str, Any]) -> Workload:
    return replace(work, config=work.config.replace(**sections))


def _fits_with(plan: Plan, fixed: dict[str, int], **sections: dict[str, Any]) -> bool:
    """Whether the run fits its hardware once these keys of its config are changed."""
    return _fits(_changed(plan.setup.work, **sections), plan.setup.hardware, fixed)


def _automatic_settings(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    """Memory keys to set back to `auto`: each that is enough alone, or else all together."""
    memory = plan.setup.work.config.memory
    given = [
        key
        for key, field in Memory.model_fields.items()
        if field.default == "auto" and getattr(memory, key) != "auto"
    ]
    enough_alone = [key for key in given if _fits_with(plan, fixed, memory={key: "auto"})]
    if enough_alone:
        for key in enough_alone:
            yield overrides({f"memory.{key}": "auto"})
    elif given and _fits_with(plan, fixed, memory=dict.fromkeys(given, "auto")):
        yield overrides({f"memory.{key}": "auto" for key in given})


def _other_layouts(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    work = plan.setup.work
    hardware = plan.setup.hardware
    if fixed and _fits(work, hardware, {}):
        best = choose(work, hardware, open_layouts(work, hardware, {}))
        yield overrides(layout_settings(best.setup))
    engines = work.config.rollout.gpus
    everything = replace(hardware, gpus=hardware.gpus + engines)
    colocated = {"gpus": 0, "sync_changes": False}
    if engines and _fits(_changed(work, rollout=colocated), everything, fixed):
        yield f"rollout.gpus=0, with all {everything.gpus} GPUs as trainer ranks"


def _more_gpus(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    work = plan.setup.work
    engines = work.config.rollout.gpus
    for multiple in _GPU_MULTIPLES:
        more = replace(plan.setup.hardware, gpus=plan.setup.hardware.gpus * multiple)
        if not _fits(work, more, {}):
            continue
        count = more.gpus + engines
        text = f"{count} GPUs"
        if engines:
            text += f", {more.gpus} of them training"
        if not _fits(work, more, fixed):
            text += f", in the layout that `megarl plan --gpus {count}` chooses when none is set"
        yield text
        return


def _more_memory(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    """The smallest card that is enough and, if it is the host that is too small, such a host."""
    work = plan.setup.work
    hardware = plan.setup.hardware
    for gib in _CARD_GIB:
        size = gib * GIB * USABLE
        is_larger = size > 1.05 * hardware.gpu_bytes  # not the same card, measured otherwise
        if is_larger and _fits(work, replace(hardware, gpu_bytes=size), fixed):
            yield f"GPUs of {gib} GiB"
            break
    if plan.gpu_load > 1:
        return
    for gib in _HOST_GIB:
        is_larger = gib * GIB > (hardware.host_bytes or 0)
        if is_larger and _fits(work, replace(hardware, host_bytes=gib * GIB), fixed):
            yield f"{gib} GiB of host memory"
            break


def _adapters(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    work = plan.setup.work
    learners = {"model": work.config.model.lora}
    if work.critic:
        learners["critic"] = work.config.critic.lora
    whole = [section for section, lora in learners.items() if not lora.is_on]
    changes = {section: {"lora": {"rank": _LORA_RANK}} for section in whole}
    adapted = replace(_changed(work, **changes), starts=None)
    if whole and work.train and _fits(adapted, plan.setup.hardware, fixed):
        settings = overrides({f"{section}.lora.rank": _LORA_RANK for section in whole})
        yield f"{settings}, which trains adapters (LoRA). Raise the learning rate tenfold"


def _simpler_algorithms(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    work = plan.setup.work
    config = work.config
    if config.rollout.keep_kv_cache and _fits_with(plan, fixed, rollout={"keep_kv_cache": False}):
        yield "rollout.keep_kv_cache=false, which computes the cache again at each step"
    if config.algorithm.kl.coef and _fits_with(plan, fixed, algorithm={"kl": {}}):
        target = " algorithm.kl.target=null" if config.algorithm.kl.target else ""
        yield f"algorithm.kl.coef=0{target}, which drops the reference"
    if config.teacher.is_exact and _fits_with(plan, fixed, teacher={"loss": "k3"}):
        yield "teacher.loss=k3, with which the teacher can leave the GPU during updates"
    if work.critic:
        grpo = _changed(work, algorithm={"name": "grpo", "advantage": "auto"})
        if _fits(replace(grpo, critic=None), plan.setup.hardware, fixed):
            yield "algorithm.name=grpo, which drops the critic"


def _shorter_responses(plan: Plan, fixed: dict[str, int]) -> Iterator[str]:
    """The longest limit that fits, with the length penalty's span scaled to match."""
    work = plan.setup.work
    longest = max(stage.tokens for stage in work.stages)
    for eighths in _RESPONSE_EIGHTHS:
        limit = longest * eighths // 8
        if not limit:
            return
        span = math.ceil(work.config.reward.overlong_tokens * limit / longest)
        rollout = {"max_response_tokens": limit}
        if _fits_with(plan, fixed, rollout=rollout, reward={"overlong_tokens": span}):
            settings = {"rollout.max_response_tokens": limit}
            if span:
                settings["reward.overlong_tokens"] = span
            yield overrides(settings)
            return
