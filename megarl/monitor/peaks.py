"""Peak memory of a step."""

import resource

import torch

from megarl.cluster.world import World


class Peaks:
    def __init__(self, world: World) -> None:
        self._world = world
        self._gpu: dict[str, int] = {}
        self.unmapped = 0  # bytes of a sleeping engine, which torch still counts

    def note(self) -> None:
        """At the end of each phase."""
        if self._world.device.type != "cuda":
            return
        free, total = torch.cuda.mem_get_info()
        for kind, size in {
            "allocated": torch.cuda.max_memory_allocated() - self.unmapped,
            "reserved": torch.cuda.memory_reserved() - self.unmapped,  # it only grows in a phase
            "device": total - free,
        }.items():
            self._gpu[kind] = max(self._gpu.get(kind, 0), size)
        torch.cuda.reset_peak_memory_stats()

    def take(self) -> dict[str, float]:
        """In GiB: the worst GPU's since the last call, and the sum of the ranks' host peaks."""
        own, self._gpu = self._gpu, {}
        ranks = self._world.gather((own, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        peaks = {f"perf/max_memory_{kind}_gb": max(gpu[kind] for gpu, _ in ranks) for kind in own}
        peaks["perf/cpu_memory_used_gb"] = sum(host for _, host in ranks)
        return {tag: size / 2**30 for tag, size in peaks.items()}
