"""The checks of gloo and NCCL.

An all-reduce over all ranks can't tell which of them is at fault. So each rank is first timed
with its like on both neighbouring nodes, and is judged by the better of the two.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from statistics import median_high
from typing import NamedTuple

import torch
import torch.distributed as dist

from megarl.cluster.world import local_device
from megarl.doctor.findings import Report, rank_name
from megarl.doctor.probe import Failure
from megarl.doctor.ranks import Member, Ranks, connect

Group = tuple[Member, ...]
Rate = float | Failure  # bytes a second through each rank's link
_FIRST_BYTES = 2**16
_ENOUGH_SECONDS = 0.1
_REPEATS = 3


class Transport(NamedTuple):
    """A library for collectives, and how it is judged."""

    name: str
    largest_bytes: int
    slow: float  # of the median rate
    patience: float  # of a check's time limit, for a group within or between nodes
    fix: str


GLOO = Transport(
    "gloo",
    2**24,
    slow=0.25,  # it shares the CPU's cores, so its rate varies
    patience=1 / 3,
    fix="Name the nodes' common network in GLOO_SOCKET_IFNAME, and check firewall, cable and MTU.",
)
NCCL = Transport(
    "NCCL",
    2**28,
    slow=0.5,
    patience=1,
    fix="Name the network in NCCL_SOCKET_IFNAME and NCCL_IB_HCA, and see ibstat and "
    "`nvidia-smi nvlink -s`. NCCL_DEBUG=INFO shows what it tried.",
)


def check_network(
    ranks: Ranks, report: Report, transport: Transport, members: Sequence[Member]
) -> None:
    """Times `members` within nodes, between nodes, and then all that connect together."""
    nodes = defaultdict[int, list[Member]](list)
    rails = defaultdict[int, list[Member]](list)
    for member in members:
        nodes[member.node].append(member)
        if transport is NCCL or member.local_rank == 0:  # gloo's ranks share one interface
            rails[member.local_rank].append(member)
    rounds = {"between nodes": list(neighbour_rounds(list(rails.values())))}
    if transport is NCCL and len(nodes) > 1:
        rounds["within a node"] = [[tuple(node) for node in nodes.values() if len(node) > 1]]

    facts = []
    broken: set[int] = set()
    for where, groups_by_round in rounds.items():
        rates: dict[Group, Rate] = {}
        for groups in groups_by_round:
            rates |= _time_groups(ranks, transport, groups, transport.patience)
        best = judge_links(rates, report, transport, where)
        broken |= {member.node for member, rate in best.items() if isinstance(rate, Failure)}
        working = [rate for rate in best.values() if not isinstance(rate, Failure)]
        if working:
            facts.append(f"{_speed(median_high(working))} {where}")

    everyone = tuple(m for m in members if m.node not in broken and m.rank not in ranks.silent)
    if len(everyone) > 1:
        for rate in _time_groups(ranks, transport, [everyone], 1).values():
            if isinstance(rate, Failure):
                text = f"they can't all-reduce over {transport.name}: {rate.reason}"
                report.problem(transport.name, f"{len(everyone)} ranks", text, transport.fix)
            else:
                facts.append(f"{_speed(rate)} in an all-reduce of {len(everyone)} ranks")
    report.summaries[transport.name] = ", ".join(facts) or "no rate was measured"


def neighbour_rounds(rings: Sequence[Sequence[Member]]) -> Iterator[list[Group]]:
    """Every pair of neighbours in the rings once, in rounds that have no member twice."""
    rounds: list[list[Group]] = [[], [], []]
    for ring in rings:
        for index in range(len(ring) - 1):
            rounds[index % 2].append((ring[index], ring[index + 1]))
        if len(ring) > 2:
            rounds[2 if len(ring) % 2 else 1].append((ring[0], ring[-1]))
    return filter(None, rounds)


def judge_links(
    rates: dict[Group, Rate], report: Report, transport: Transport, where: str
) -> dict[Member, Rate]:
    """Names the members that are cut off or slow in all their groups. Returns each one's best."""
    best: dict[Member, Rate] = {}
    for group, rate in rates.items():
        for member in group:
            best[member] = max(best.get(member, rate), rate, key=_as_number)
    working = [rate for rate in best.values() if not isinstance(rate, Failure)]
    usual = median_high(working or [0])

    def fault(rate: Rate) -> str:
        if isinstance(rate, Failure):
            return f"{transport.name} fails {where}: {rate.reason}"
        if rate < transport.slow * usual:
            return f"{transport.name} is slow {where}: {_speed(rate)}, against {_speed(usual)}"
        return ""

    for member, rate in best.items():
        if fault(rate):
            report.problem(transport.name, rank_name(member), fault(rate), transport.fix)
    for group, rate in rates.items():
        if fault(rate) and not any(fault(best[member]) for member in group):
            # Each end does well with another. A slow path may be a distant switch.
            note = report.problem if isinstance(rate, Failure) else report.warning
            note(transport.name, " to ".join(map(rank_name, group)), fault(rate), transport.fix)
    return best


def _as_number(rate: Rate) -> float:
    return 0.0 if isinstance(rate, Failure) else rate


def _speed(rate: float) -> str:
    return f"{rate / 1e9:.3g} GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g} MB/s"


def _time_groups(
    ranks: Ranks, transport: Transport, groups: Sequence[Group], patience: float
) -> dict[Group, Rate]:
    """Times the groups at once. One with a silent rank says nothing of the network."""
    seconds = ranks.seconds * patience
    checks = {}
    for group in groups:
        if ranks.silent.isdisjoint(member.rank for member in group):
            name = uuid.uuid4().hex
            for index, member in enumerate(group):
                arguments = transport.name, name, index, len(group), seconds
                checks[member.rank] = partial(time_all_reduce, *arguments)
    results = ranks.ask(checks, seconds)
    return {
        group: min((results[member.rank] for member in group), key=_as_number)
        for group in groups
        if all(member.rank in results for member in group)
    }


def time_all_reduce(library: str, name: str, rank: int, size: int, seconds: float) -> float:
    """The bus bandwidth of an all-reduce, which grows only while a slow link leaves time."""
    transport = NCCL if library == NCCL.name else GLOO
    device = torch.device("cpu")
    if transport is NCCL:
        device = local_device()
        torch.cuda.set_device(device)
    limit = 2 * seconds  # the probe's own limit comes first
    dist.init_process_group(
        transport.name.lower(),
        store=dist.PrefixStore(name, connect(limit)),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=limit),
    )

    def all_reduce(count: int) -> float:
        ones = torch.ones(count // 4, device=device)
        ones[0].item()  # waits for the GPU, here and below
        start = time.perf_counter()
        dist.all_reduce(ones)
        ones[0].item()
        elapsed = torch.tensor([time.perf_counter() - start], device=device)
        if not (ones == size).all():
            raise RuntimeError("an all-reduce gave a wrong sum")
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)  # so that all ranks decide alike
        return elapsed.item()

    count = _FIRST_BYTES
    while True:
        elapsed = min(all_reduce(count) for _ in range(_REPEATS))
        if elapsed > _ENOUGH_SECONDS or count >= transport.largest_bytes:
            return 2 * (size - 1) / size * count / elapsed
        count *= 4
