"""The checks that each node makes by itself: versions, GPUs, memory and the sandbox."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import NamedTuple, TypeVar

import psutil
import torch

from megarl.cluster.local import local_ranks
from megarl.cluster.preflight import versions
from megarl.cluster.world import local_device
from megarl.doctor.findings import Report, listed, rank_name
from megarl.doctor.probe import Failure
from megarl.doctor.ranks import Member, Ranks
from megarl.memory.hardware import GIB, host_limit
from megarl.rewards.sandbox.box import choose

T = TypeVar("T")
SLOW_GPU = 0.75  # of the median rate of cards with the same name
TAKEN_GPU = 0.1  # of a card's memory, in use before a run starts
RANK_BYTES = GIB  # what a rank needs of its host before any model
SHARED_BYTES = GIB  # of /dev/shm, for NCCL and vLLM between a node's ranks
_MATRIX = 8192
_PRODUCTS = 50


class Gpu(NamedTuple):
    """A rank's card."""

    name: str
    on_node: int  # the cards that its node shows
    free_bytes: int
    total_bytes: int
    tflops: float


class HostMemory(NamedTuple):
    free_bytes: int  # within the job's limit
    shared_bytes: int
    ranks: int


def check_versions(ranks: Ranks, report: Report, with_gpus: bool) -> None:
    """Compares each node with the most common installation."""
    nodes = _on_nodes(ranks, report, "versions", versions)
    usual = {}
    for name in next(iter(nodes.values()), {}):
        usual[name] = Counter(own.get(name) for own in nodes.values()).most_common(1)[0][0]
        for member, own in nodes.items():
            if own.get(name) != usual[name]:
                text = f"its {name} is {own.get(name)}, and other nodes' is {usual[name]}"
                report.problem("versions", member.host, text, "Install the same on every node.")
    if with_gpus and usual.get("vllm") == "none":
        fix = "Install megarl with the extra `gpu`."
        report.warning("versions", "every node", "vLLM is missing, so generation is slow", fix)
    installed = [f"{name} {version}" for name, version in usual.items() if version != "none"]
    report.summaries["versions"] = ", ".join(installed)


def check_gpus(ranks: Ranks, report: Report) -> list[Member]:
    """Returns the ranks whose GPU works."""
    results = ranks.ask({member.rank: partial(try_gpu) for member in ranks.living})
    gpus = {ranks.members[rank]: gpu for rank, gpu in results.items() if isinstance(gpu, Gpu)}
    for rank, result in results.items():
        place = rank_name(ranks.members[rank])
        if isinstance(result, Failure):
            fix = "See nvidia-smi and dmesg, and that torch's CUDA suits the driver."
            report.problem("GPUs", place, f"its GPU doesn't work: {result.reason}", fix)
        elif result is None and gpus:
            fix = "Check CUDA_VISIBLE_DEVICES, and that the container is given the GPUs."
            report.problem("GPUs", place, "it sees no GPU, and other ranks do", fix)
    report.summaries["GPUs"] = "none, so this is a CPU set-up" if report.ok else "none works"
    if gpus:
        judge_gpus(gpus, report)
    return list(gpus)


def judge_gpus(gpus: dict[Member, Gpu], report: Report) -> None:
    """Compares the cards that work with each other."""
    names = Counter(gpu.name for gpu in gpus.values())
    usual_rates = {
        name: median_high(gpu.tflops for gpu in gpus.values() if gpu.name == name) for name in names
    }
    usual_count = median_high(gpu.on_node for gpu in gpus.values())
    for member, gpu in gpus.items():
        place = f"{member.host} (GPU {member.local_rank})"
        usual = usual_rates[gpu.name]
        if gpu.tflops < SLOW_GPU * usual:
            text = f"it is slow: {gpu.tflops:.0f} TFLOPS, and its like reach {usual:.0f}"
            fix = "See `nvidia-smi -q -d PERFORMANCE` for throttling, or leave the node out."
            report.problem("GPUs", place, text, fix)
        taken = gpu.total_bytes - gpu.free_bytes
        if taken > TAKEN_GPU * gpu.total_bytes:
            text = f"{taken / GIB:.0f} of its {gpu.total_bytes / GIB:.0f} GiB are in use"
            report.warning("GPUs", place, text, "End the processes that nvidia-smi lists.")
        if member.local_rank == 0 and gpu.on_node < usual_count:
            text = f"it shows {gpu.on_node} GPUs, and other nodes {usual_count}"
            report.warning("GPUs", member.host, text, "See whether dmesg tells of a lost card.")
    kinds = [f"{count} × {name} at {usual_rates[name]:.0f} TFLOPS" for name, count in names.items()]
    least = min(gpu.free_bytes for gpu in gpus.values())
    report.summaries["GPUs"] = f"{listed(kinds)}; at least {least / GIB:.1f} GiB free"


def check_memory(ranks: Ranks, report: Report, with_gpus: bool) -> None:
    nodes = _on_nodes(ranks, report, "memory", host_memory)
    free = [memory.free_bytes for memory in nodes.values()] or [0]
    usual = median_high(free)
    fix = "End what else runs there, or raise the job's or the container's memory limit."
    for member, memory in nodes.items():
        text = f"only {memory.free_bytes / GIB:.1f} GiB of host memory are free"
        if memory.free_bytes < memory.ranks * RANK_BYTES:
            report.problem("memory", member.host, f"{text} for {memory.ranks} rank(s)", fix)
        elif memory.free_bytes < usual / 2:
            report.warning("memory", member.host, f"{text}, and {usual / GIB:.1f} elsewhere", fix)
        if with_gpus and memory.ranks > 1 and memory.shared_bytes < SHARED_BYTES:
            text = f"/dev/shm has only {memory.shared_bytes / 2**20:.0f} MiB free"
            report.warning("memory", member.host, text, "Give Docker --ipc=host or --shm-size=16g.")
    report.summaries["memory"] = f"at least {min(free) / GIB:.1f} GiB free on a host"


def check_sandbox(ranks: Ranks, report: Report) -> None:
    kinds = set()
    checks = {member.rank: partial(sandbox_kind) for member in ranks.leaders}
    for rank, kind in ranks.ask(checks).items():
        if isinstance(kind, Failure):
            text = f"code rewards and the Python tool can't run: {kind.reason}"
            fix = "Install bubblewrap and allow user namespaces, or use Linux 5.13 with Landlock."
            report.warning("sandbox", ranks.members[rank].host, text, fix)
        else:
            kinds.add(kind)
    report.summaries["sandbox"] = listed(sorted(kinds)) or "none"


def _on_nodes(ranks: Ranks, report: Report, name: str, check: Callable[[], T]) -> dict[Member, T]:
    """The results of a check that only a broken node fails."""
    results = {}
    checks = {member.rank: partial(check) for member in ranks.leaders}
    for rank, result in ranks.ask(checks).items():
        member = ranks.members[rank]
        if isinstance(result, Failure):
            text = f"its {name} can't be read: {result.reason}"
            report.problem(name, member.host, text, "Check its load, disks and installation.")
        else:
            results[member] = result
    return results


def try_gpu() -> Gpu | None:
    """Multiplies matrices on this rank's card. None on a node that is meant to have none."""
    device = local_device()
    if device.type != "cuda":
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not is_hidden and any(Path("/dev").glob("nvidia[0-9]*")):
            torch.cuda.init()  # it raises the reason
        return None
    torch.cuda.set_device(device)
    free, total = torch.cuda.mem_get_info()
    ones = torch.ones(_MATRIX, _MATRIX, dtype=torch.bfloat16, device=device)
    if not (ones @ ones == _MATRIX).all():
        raise RuntimeError("it multiplies wrongly")
    start = time.perf_counter()
    for _ in range(_PRODUCTS):
        torch.mm(ones, ones)
    torch.cuda.synchronize()
    tflops = _PRODUCTS * 2 * _MATRIX**3 / (time.perf_counter() - start) / 1e12
    return Gpu(torch.cuda.get_device_name(), torch.cuda.device_count(), free, total, tflops)


def host_memory() -> HostMemory:
    free = min(psutil.virtual_memory().available, host_limit())
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return HostMemory(free, shared, local_ranks())


def sandbox_kind() -> str:
    isolation, _ = choose("auto")
    return isolation.kind
