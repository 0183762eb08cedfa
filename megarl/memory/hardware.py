"""What a plan knows of the machines."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 2**30
USABLE = 0.98  # of a card's nominal size: an H100 of "80" has 79.2 GiB for a process


class Card(NamedTuple):
    """A kind of GPU, with its speeds."""

    name: str
    tflops: float  # dense bf16
    bandwidth: float  # of its memory, in GB/s
    link: float  # to the other cards of its node, one way, in GB/s that collectives reach
    fp8: bool = True


# The first name that is part of a device's decides.
CARDS = [
    Card("H100 PCIe", 756, 2000, 25),
    Card("H100 NVL", 835, 3900, 25),
    Card("H200 NVL", 835, 4800, 25),
    Card("H100", 989, 3350, 300),
    Card("H200", 989, 4800, 300),
    Card("H800", 989, 3350, 150),
    Card("H20", 148, 4000, 300),
    Card("B200", 2250, 8000, 600),
    Card("A100", 312, 1555, 200, fp8=False),
    Card("A800", 312, 1935, 140, fp8=False),
    Card("A40", 150, 696, 15, fp8=False),
    Card("L40S", 362, 864, 15),
    Card("L40", 181, 864, 15),
]


def find_card(device_name: str) -> Card | None:
    """The card that a device's name stands for, if it is a known one."""
    if "RTX A4" in device_name:  # an A4000 is no A40
        return None
    return next((card for card in CARDS if card.name.lower() in device_name.lower()), None)


def usual_card(gpu_bytes: float) -> Card:
    """The card to assume where only the size of its memory is known."""
    name = "H100" if gpu_bytes > 64 * GIB else "A100"
    return next(card for card in CARDS if card.name == name)


@dataclass(frozen=True)
class Hardware:
    """The trainers' GPUs and their hosts."""

    gpus: int
    gpu_bytes: float  # that a run may count on
    card: Card
    per_node: int = 8
    host_bytes: float | None = None  # of one node. None: enough
    cores: int = 12  # for each GPU

    @property
    def local(self) -> int:
        """The GPUs on one node."""
        return min(self.gpus, self.per_node)


def host_limit(root: Path = Path("/")) -> int:
    """The least of the machine's memory, the control groups' limits and the SLURM job's."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits(root)]
    job_mib = _slurm_mib()
    if job_mib:  # --mem=0 asks for the whole node
        limits.append(job_mib * 2**20)
    return min(limits)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control groups and of their parents, in bytes."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount = root / "sys/fs/cgroup"
            name = "memory.max"
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        # A container sees its own group as the root, whatever the path says.
        for group in (Path(path), *Path(path).parents):
            file = mount / group.relative_to("/") / name
            text = file.read_text().strip() if os.access(file, os.R_OK) else ""
            if text.isdigit():
                yield int(text)


def _slurm_mib() -> int:
    """The memory that the SLURM job has on this node, or 0 if it has no limit."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdigit() else 0

    by_cpus = number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    by_gpus = number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return number("MEM_PER_NODE") or by_cpus or by_gpus
