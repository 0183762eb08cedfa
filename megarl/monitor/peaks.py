"""Peak memory of each phase, beside the plan's."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from megarl.cluster.world import World
from megarl.memory.hardware import GIB

# The plan's phase that each timed one belongs to.
_PLANNED = {"gen": "generate", "testing": "generate", "wake": "generate", "ref": "reference"}
_PLANNED |= {"values": "critic", "update_critic": "critic", "update_actor": "update"}
_PLANNED |= {"sync_weights": "reshard", "load": "load", "save_checkpoint": "checkpoint"}
_ADVICE = {
    "generate": "Lower memory.kv_cache_gib",
    "load": "Set memory.engine_sleep=true, add to memory.offload, or raise parallel.tp",
    "reshard": "Lower memory.bucket_mib or memory.kv_cache_gib, or add to memory.offload",
    "offload": "Set memory.engine_sleep=true, or add to memory.offload",
    "": "Lower memory.tokens_per_microbatch, set memory.recompute=full, or raise parallel.cp",
}


class Peaks:
    def __init__(self, world: World) -> None:
        self._world, self._tensors, self._pool = world, dict[str, int](), dict[str, int]()
        self.planned: dict[str, float] = {}
        # Bytes of a sleeping engine, which torch still counts.
        self.unmapped: Callable[[], int] = lambda: 0

    def note(self, name: str) -> None:
        """At the end of each timed phase."""
        if self._world.device.type != "cuda":
            return
        free, total = torch.cuda.mem_get_info()
        phase, peak = _PLANNED.get(name, ""), torch.cuda.max_memory_allocated() - self.unmapped()
        self._tensors[phase] = max(self._tensors.get(phase, 0), peak)
        # The pool only grows within a phase.
        for kind, size in (
            ("allocated", peak),
            ("reserved", self._reserved()),
            ("device", total - free),
        ):
            self._pool[kind] = max(self._pool.get(kind, 0), size)
        torch.cuda.reset_peak_memory_stats()

    def take(self) -> dict[str, float]:
        """In GiB: the worst GPU's since the last call, and the sum of the ranks' host peaks."""
        own = {f"perf/max_memory_{kind}_gb": float(size) for kind, size in self._pool.items()}
        phases = [phase for phase in self._tensors if phase in self.planned]
        if phases:
            own["memory/overhead_gib"] = overhead = self._overhead()
            own |= {f"memory/{phase}_gib": self._tensors[phase] + overhead for phase in phases}
        self._tensors, self._pool = {}, {}
        ranks = self._world.gather((own, _host_peak()))
        peaks = {tag: max(gpu[tag] for gpu, _ in ranks) for tag in own}
        peaks |= {f"memory/{phase}_planned_gib": self.planned[phase] for phase in phases}
        peaks["perf/cpu_memory_used_gb"] = sum(host for _, host in ranks)
        return {tag: size / GIB for tag, size in peaks.items()}

    def explain(self, name: str, error: Exception) -> str:
        """Of a phase that ran out of GPU memory."""
        phase, facts = _PLANNED.get(name, name), []
        if phase in self.planned:
            facts.append(f"The plan had {self.planned[phase] / GIB:.1f} GiB for it.")
        elif self.planned:
            facts.append(f"The plan had {max(self.planned.values()) / GIB:.1f} GiB for any phase.")
        if self._world.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            tensors = torch.cuda.max_memory_allocated() - self.unmapped()
            facts.append(
                f"Tensors had reached {tensors / GIB:.1f} GiB, and CUDA, NCCL and other processes "
                f"held {(total - free - self._reserved()) / GIB:.1f} more, of {total / GIB:.1f}."
            )
        cause = ". ".join(str(error).split(". ")[:2]).strip()
        return (
            f"rank {self._world.rank} ran out of GPU memory in the {phase} phase ({cause}). "
            f"{' '.join(facts)}\n{_ADVICE.get(phase, _ADVICE[''])}; or lower memory.gpu_fraction, "
            "which the `auto` settings follow. None of these changes what is learned."
        )

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved() - self.unmapped()

    def _overhead(self) -> float:
        """What this rank holds outside torch. Without NVML, ranks on one card get equal shares."""
        world = self._world
        card = str(torch.cuda.get_device_properties(world.device).uuid)
        pools = [size for where, size in world.gather((card, self._reserved())) if where == card]
        if own := _process_bytes(card):
            return own - self._reserved()
        return (world.gpu_bytes - torch.cuda.mem_get_info()[0] - sum(pools)) / len(pools)


def _host_peak() -> int:
    """Not getrusage's, which starts at the peak of whichever process launched this one."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss


def _process_bytes(uuid: str) -> int | None:
    """By the driver's count. In a container it may not know this process by our id."""
    try:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    except Exception:  # not installed, or one of its own many errors
        return None
    return next((p.usedGpuMemory for p in running if p.pid == os.getpid()), None)


def is_out_of_memory(error: Exception) -> bool:
    """vLLM, NCCL and cuBLAS allocate by themselves, and fail in words of their own."""
    signs = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
