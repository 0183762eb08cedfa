"""`megarl doctor`: checks the nodes and their network, before any model loads."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from megarl.cli.arguments import AsJson, Ray
from megarl.cli.output import reserve_stdout
from megarl.cluster.launch import rank_count, run_ranks
from megarl.doctor.probe import Failure, Probe
from megarl.errors import InputError
from megarl.monitor.console import say


def doctor(
    nproc: Annotated[
        int | None, typer.Option(min=1, help="Start this many ranks. Default: one for each GPU.")
    ] = None,
    ray: Ray = None,
    folder: Annotated[
        str,
        typer.Option("--dir", envvar="MEGARL_RUN_DIR", help="Where runs will be written."),
    ] = ".",
    wait: Annotated[
        int, typer.Option(min=1, max=3600, help="Seconds for a late rank, and for each check.")
    ] = 30,
    as_json: AsJson = False,
) -> None:
    """Check each node's versions, GPUs, memory, folder and sandbox, and the network."""
    shared = Path(os.path.abspath(os.path.expanduser(folder)))
    command = ["-m", "megarl", "doctor", f"--dir={shared}", f"--wait={wait}"]
    if as_json:
        command.append("--json")
    if ray is not None:
        raise typer.Exit(_start_on_ray(nproc, command, ray))
    size = rank_count(nproc)
    if "WORLD_SIZE" not in os.environ:
        size = nproc or _gpu_count(wait)
        if size > 1:
            raise typer.Exit(run_ranks(size, command))

    stdout = reserve_stdout()
    from megarl.doctor.checks import OFFERED, examine
    from megarl.doctor.ranks import Ranks, follow, own_member

    if own_member().rank:
        raise typer.Exit(follow(OFFERED, wait))
    ranks = Ranks(size, wait)
    report = examine(ranks, shared)
    # First, because a launcher ends all ranks once one has failed.
    say(report.as_json() if as_json else report.as_text(), stdout)
    status = 0 if report.ok else 1
    ranks.dismiss(status)
    raise typer.Exit(status)


def _gpu_count(seconds: float) -> int:
    """At least 1. If the driver doesn't answer, one rank will say so."""
    import torch

    with closing(Probe(torch.cuda.device_count, seconds)) as probe:
        count = probe.result()
    return 1 if isinstance(count, Failure) else max(count, 1)


def _start_on_ray(nproc: int | None, command: list[str], address: str) -> int:
    from megarl.cluster.ray_connect import connect

    if "WORLD_SIZE" in os.environ:
        raise InputError("--ray starts ranks itself. Under torchrun, leave it out.")
    with connect(address):
        from megarl.cluster.ray_launch import run_on_ray
        from megarl.cluster.ray_place import cluster_size

        kind, sizes = cluster_size()
        count = nproc or (sum(sizes) if kind == "GPU" else 1)
        return run_on_ray(count, 1, command, {})
