"""What a plan knows of the machines."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 2**30
USABLE = 0.98  # of a card's nominal size: an H100 of "80" has 79.2 GiB for a process


class Card(NamedTuple):
    name: str
    tflops: float  # dense bf16
    bandwidth: float  # of its memory, in GB/s
    link: float  # to the other cards of its node, one way, in GB/s that collectives reach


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
    Card("A100", 312, 1555, 200),
    Card("A800", 312, 1935, 140),
    Card("A40", 150, 696, 15),
    Card("L40S", 362, 864, 15),
    Card("L40", 181, 864, 15),
]


def find_card(device_name: str) -> Card | None:
    if "RTX A4" in device_name:  # an A4000 is no A40
        return None
    return next((card for card in CARDS if card.name.lower() in device_name.lower()), None)


def usual_card(gpu_bytes: float) -> Card:
    """For a plan that knows only the size."""
    return next(card for card in CARDS if card.name == ("H100" if gpu_bytes > 64 * GIB else "A100"))


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_bytes: float  # that a run may count on
    card: Card
    per_node: int = 8
    host_bytes: float | None = None  # of one node. None: enough
    cores: int = 12  # for each GPU

    @property
    def local(self) -> int:
        return min(self.gpus, self.per_node)


def host_limit(root: Path = Path("/")) -> int:
    """The least of the machine's memory, the control groups' limits and the SLURM job's."""
    limits = [psutil.virtual_memory().total]
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        # A container sees its own group as the root, whatever the path says.
        for group in (Path(path), *Path(path).parents):
            file = root / "sys/fs/cgroup" / mount / group.relative_to("/") / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))

    def slurm(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    by_share = slurm("MEM_PER_CPU") * slurm("CPUS_ON_NODE") or (
        slurm("MEM_PER_GPU") * slurm("GPUS_ON_NODE")
    )
    if mib := slurm("MEM_PER_NODE") or by_share:  # --mem=0 asks for the whole node
        limits.append(mib * 2**20)
    return min(limits)
