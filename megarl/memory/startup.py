"""The plan of a run that has started: for its own layout, on the machine that it finds."""

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.memory.advice import refusal
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB, Hardware
from megarl.memory.parameters import parameters
from megarl.memory.plan import Plan, choose
from megarl.memory.setup import Packing, Setup
from megarl.memory.workload import Workload

CPU_TOKENS = 4096  # in a pack
_OVERRIDE = "`megarl plan` shows every part. memory.check=false starts the run anyway."


def plan_on_gpus(work: Workload, hardware: Hardware, layout: Layout) -> Plan:
    """The fastest settings for this layout. Refuses a run that can't fit."""
    plan = choose(work, hardware, [layout])
    if not plan.fits and work.config.memory.check:
        axes = ("tp", "pp", "vpp", "cp", "ep", "etp", "engine_tp")
        fixed = {axis: getattr(layout, axis) for axis in axes}
        raise InputError(f"This run would not fit in memory. {refusal(plan, fixed)}\n{_OVERRIDE}")
    return plan


def plan_on_cpus(work: Workload, hardware: Hardware, layout: Layout) -> Plan:
    """The plan without a GPU. There is only one memory, so `auto` offloads nothing."""
    given = work.config.memory
    tokens = CPU_TOKENS if given.tokens_per_microbatch == "auto" else given.tokens_per_microbatch
    packing = Packing(tokens, "none" if given.recompute == "auto" else given.recompute)
    on_host = given.optimizer_step == "host"
    sleep = given.engine_sleep is True and not layout.engine_gpus
    setup = Setup(work, hardware, layout, given.offloaded, on_host, sleep, 0)
    plan = Plan(setup, [packing] * len(work.stages))
    trainer_phases = []
    for phases in plan.gpu:
        trainer_phases += [parts for phase, parts in phases.items() if phase != "engine"]
    fullest = max(trainer_phases, key=total)
    need = hardware.local * (fullest["weights"] + fullest["gradients"] + fullest["optimizer"])
    need += setup.engines_beside * parameters(work.spec) * work.size
    if given.check and hardware.host_bytes and need > hardware.host_bytes:
        raise InputError(
            f"Without a GPU, this run's weights, gradients and optimizer take {need / GIB:.1f} GiB "
            f"of a host that has {hardware.host_bytes / GIB:.1f}. Use a smaller model. {_OVERRIDE}"
        )
    return plan
