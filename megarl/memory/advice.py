"""When nothing fits: what is too large, and the smallest changes that would do."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from megarl.config.memory import Memory
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB, USABLE, Hardware
from megarl.memory.layouts import open_layouts
from megarl.memory.plan import Plan, choose, leanest
from megarl.memory.report import layout_settings, overrides
from megarl.memory.workload import Workload


def diagnose(plan: Plan) -> str:
    (phase, parts), room = plan.peak, plan.setup.room
    who = "An engine" if phase == "engine" else f"The {phase} phase"
    place = f"{who} needs {total(parts) / GIB:.1f} GiB of a GPU"
    if plan.gpu_load <= 1:
        parts, room = plan.host, plan.setup.hardware.host_bytes or 0
        place = f"With enough offloaded to fit the GPUs, a host needs {total(parts) / GIB:.1f} GiB"
    largest = max(parts, key=lambda part: parts[part])
    awake = plan.setup.work.config.rollout.keep_kv_cache and not plan.setup.split
    return (
        f"{place}, and may use {room / GIB:.1f}. "
        f"Its largest part is {largest}, at {parts[largest] / GIB:.1f} GiB."
        + " With rollout.keep_kv_cache, the engine can't sleep while the actor trains."
        * awake
    )


def remedies(plan: Plan, fixed: dict[str, int]) -> tuple[list[str], list[str]]:
    """Changes that fit, each by itself: those that keep the maths, and those that don't."""
    work, hardware = plan.setup.work, plan.setup.hardware
    config = work.config

    def attempt(
        work: Workload = work, hardware: Hardware = hardware, fixed: dict[str, int] = fixed
    ) -> bool:
        layouts = open_layouts(work, hardware, fixed)
        return bool(layouts) and leanest(work, hardware, layouts).fits

    def changed(**sections: dict[str, Any]) -> Workload:
        return replace(work, config=config.replace(**sections))

    def least(values: Iterable[int], fits: Callable[[int], bool], text: str) -> Iterator[str]:
        if value := next(filter(fits, values), None):
            yield text.format(value)

    same = []
    automatic = {k: "auto" for k, field in Memory.model_fields.items() if field.default == "auto"}
    given = {key: "auto" for key in automatic if getattr(config.memory, key) != "auto"}
    alone = [{key: "auto"} for key in given if attempt(changed(memory={key: "auto"}))]
    for keys in alone or [given] * bool(given and attempt(changed(memory=given))):
        same.append(overrides({f"memory.{key}": value for key, value in keys.items()}))
    if fixed and attempt(fixed={}):
        best = choose(work, hardware, open_layouts(work, hardware, {}))
        same.append(overrides(layout_settings(best.setup.layout)))
    engines = config.rollout.gpus
    everything = replace(hardware, gpus=hardware.gpus + engines)
    if engines and attempt(changed(rollout={"gpus": 0}), everything):
        same.append(f"rollout.gpus=0, with all {everything.gpus} GPUs as trainer ranks")
    for more in (replace(hardware, gpus=hardware.gpus * 2**n) for n in range(1, 5)):
        if attempt(hardware=more, fixed={}):
            count = more.gpus + engines
            relaid = f", in the layout that `megarl plan --gpus {count}` chooses when none is set"
            share = f", {more.gpus} of them training" * bool(engines)
            same.append(f"{count} GPUs{share}" + relaid * (not attempt(hardware=more)))
            break
    sizes = (24, 40, 48, 80, 96, 141, 180)
    cards = (n for n in sizes if n * GIB * USABLE > 1.05 * hardware.gpu_bytes)
    same += least(
        cards,
        lambda n: attempt(hardware=replace(hardware, gpu_bytes=n * GIB * USABLE)),
        "GPUs of {} GiB",
    )
    if plan.gpu_load <= 1:
        hosts = (
            n
            for n in (64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
            if n * GIB > (hardware.host_bytes or 0)
        )
        same += least(
            hosts,
            lambda n: attempt(hardware=replace(hardware, host_bytes=n * GIB)),
            "{} GiB of host memory",
        )

    other = []
    if config.rollout.keep_kv_cache and attempt(changed(rollout={"keep_kv_cache": False})):
        other.append("rollout.keep_kv_cache=false, which computes the cache again at each step")
    if config.algorithm.kl.coef and attempt(changed(algorithm={"kl": {}})):
        target = " algorithm.kl.target=null" * bool(config.algorithm.kl.target)
        other.append(f"algorithm.kl.coef=0{target}, which drops the reference")
    without_critic = {"name": "grpo", "advantage": "auto"}
    if work.critic and attempt(replace(changed(algorithm=without_critic), critic=None)):
        other.append("algorithm.name=grpo, which drops the critic")
    longest = max(stage.tokens for stage in work.stages)
    for limit in filter(None, (longest * n // 8 for n in (6, 4, 2, 1))):
        shorter = {"rollout.max_response_tokens": limit}
        if span := math.ceil(config.reward.overlong_tokens * limit / longest):
            shorter["reward.overlong_tokens"] = span
        if attempt(
            changed(rollout={"max_response_tokens": limit}, reward={"overlong_tokens": span})
        ):
            other.append(overrides(shorter))
            break
    return same, other


def refusal(plan: Plan, fixed: dict[str, int]) -> str:
    lines = [diagnose(plan)]
    titles = (
        "Any one of these fits, and keeps the maths:",
        "These fit too, but change what is learned:",
    )
    for title, changes in zip(titles, remedies(plan, fixed), strict=True):
        lines += [title, *(f"  {change}" for change in changes)] * bool(changes)
    if not lines[1:]:
        lines.append("No single change is enough. Use a smaller model, or far more hardware.")
    return "\n".join(lines)
