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
_PLAN_PHASES = {
    "gen": "generate",
    "testing": "generate",
    "wake": "generate",
    "ref": "reference",
    "teacher": "teacher",
    "values": "critic",
    "update_critic": "critic",
    "update_actor": "update",
    "sync_weights": "reshard",
    "load": "load",
    "save_checkpoint": "checkpoint",
}
_ADVICE = {
    "generate": "Lower memory.kv_cache_gib",
    "load": "Set memory.engine_sleep=true, add to memory.offload, or raise parallel.tp",
    "reshard": "Lower memory.bucket_mib or memory.kv_cache_gib, or add to memory.offload",
    "offload": "Set memory.engine_sleep=true, or add to memory.offload",
}
_DEFAULT_ADVICE = (
    "Lower memory.tokens_per_microbatch, set memory.recompute=full, or raise parallel.cp"
)
_OUT_OF_MEMORY_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Peaks:
    """Measures this rank's peak memory in each phase of a step. It counts in bytes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._tensor_peaks: dict[str, int] = {}  # by the plan's phase
        self._step_peaks: dict[str, int] = {}  # allocated, reserved, and on the whole device
        self.planned: dict[str, float] = {}
        # Bytes of a sleeping engine, which torch still counts.
        self.unmapped: Callable[[], int] = lambda: 0

    def note(self, name: str) -> None:
        """Records the peak of the timed phase that has just ended."""
        if self._world.device.type != "cuda":
            return
        free, total = torch.cuda.mem_get_info()
        phase = _PLAN_PHASES.get(name, "")
        peak = self._peak_allocated()
        self._tensor_peaks[phase] = max(self._tensor_peaks.get(phase, 0), peak)
        # Torch's pool only grows within a phase, so its present size is its peak.
        sizes = {"allocated": peak, "reserved": self._reserved(), "device": total - free}
        for kind, size in sizes.items():
            self._step_peaks[kind] = max(self._step_peaks.get(kind, 0), size)
        torch.cuda.reset_peak_memory_stats()

    def take(self) -> dict[str, float]:
        """The metrics since the last call, in GiB. All ranks call it.

        They are the fullest GPU's peaks, and the sum of the ranks' peaks on the host.
        """
        own = {f"perf/max_memory_{kind}_gb": float(size) for kind, size in self._step_peaks.items()}
        phases = [phase for phase in self._tensor_peaks if phase in self.planned]
        if phases:
            overhead = self._overhead()
            own["memory/overhead_gib"] = overhead
            for phase in phases:
                own[f"memory/{phase}_gib"] = self._tensor_peaks[phase] + overhead
        self._tensor_peaks = {}
        self._step_peaks = {}

        ranks = self._world.gather((own, _host_peak()))
        peaks = {tag: max(gpu[tag] for gpu, _ in ranks) for tag in own}
        for phase in phases:
            peaks[f"memory/{phase}_planned_gib"] = self.planned[phase]
        peaks["perf/cpu_memory_used_gb"] = sum(host for _, host in ranks)
        return {tag: size / GIB for tag, size in peaks.items()}

    def explain(self, name: str, error: Exception) -> str:
        """The message for a timed phase that ran out of GPU memory."""
        phase = _PLAN_PHASES.get(name, name)
        facts = []
        if phase in self.planned:
            facts.append(f"The plan had {self.planned[phase] / GIB:.1f} GiB for it.")
        elif self.planned:
            facts.append(f"The plan had {max(self.planned.values()) / GIB:.1f} GiB for any phase.")
        if self._world.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            tensors = self._peak_allocated()
            outside_torch = total - free - self._reserved()
            facts.append(
                f"Tensors had reached {tensors / GIB:.1f} GiB, and CUDA, NCCL and other processes "
                f"held {outside_torch / GIB:.1f} more, of {total / GIB:.1f}."
            )
        sentences = str(error).split(". ")
        cause = ". ".join(sentences[:2]).strip()
        advice = _ADVICE.get(phase, _DEFAULT_ADVICE)
        return (
            f"rank {self._world.rank} ran out of GPU memory in the {phase} phase ({cause}). "
            f"{' '.join(facts)}\n{advice}; or lower memory.gpu_fraction, "
            "which the `auto` settings follow. None of these changes what is learned."
        )

    def _peak_allocated(self) -> int:
        return torch.cuda.max_memory_allocated() - self.unmapped()

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved() - self.unmapped()

    def _overhead(self) -> float:
        """What this rank holds outside torch. Without NVML, ranks on one card get equal shares."""
        world = self._world
        card = str(torch.cuda.get_device_properties(world.device).uuid)
        ranks = world.gather((card, self._reserved()))
        process_bytes = _process_bytes(card)
        if process_bytes:
            return process_bytes - self._reserved()
        pools = [reserved for other_card, reserved in ranks if other_card == card]
        free, _ = torch.cuda.mem_get_info()
        return (world.gpu_bytes - free - sum(pools)) / len(pools)


def _host_peak() -> int:
    """This process's peak resident bytes. getrusage's would start at its launcher's peak."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss


def _process_bytes(uuid: str) -> int | None:
    """What the driver counts for this process. In a container it may not know our id."""
    try:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    except Exception:  # not installed, or one of its own many errors
        return None
    for process in running:
        if process.pid == os.getpid():
            return process.usedGpuMemory
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Whether the GPU ran out of memory. vLLM, NCCL and cuBLAS say so in words of their own."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    has_sign = any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    return isinstance(error, RuntimeError) and has_sign
