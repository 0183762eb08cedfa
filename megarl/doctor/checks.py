"""Rank 0's round of all the checks."""

from pathlib import Path

from megarl.cluster.preflight import versions
from megarl.doctor import nodes
from megarl.doctor.findings import Report, rank_name
from megarl.doctor.folder import check_folder, visit_folder
from megarl.doctor.network import GLOO, NCCL, check_network, time_all_reduce
from megarl.doctor.ranks import Ranks

# All that rank 0 can have another rank do.
OFFERED = (
    nodes.try_gpu,
    versions,
    nodes.host_memory,
    nodes.sandbox_kind,
    visit_folder,
    time_all_reduce,
)


def examine(ranks: Ranks, folder: Path) -> Report:
    report = Report()
    counts = f"{len(ranks.members)} of {ranks.size}, on {len(ranks.leaders)} node(s)"
    report.summaries["ranks"] = counts
    with_gpus = nodes.check_gpus(ranks, report)
    nodes.check_versions(ranks, report, bool(with_gpus))
    nodes.check_memory(ranks, report, bool(with_gpus))
    nodes.check_sandbox(ranks, report)
    check_folder(ranks, report, folder)
    if len(ranks.living) > 1:
        check_network(ranks, report, GLOO, ranks.living)
    with_gpus = [member for member in with_gpus if member.rank not in ranks.silent]
    if len(with_gpus) > 1:
        check_network(ranks, report, NCCL, with_gpus)
    _name_missing(ranks, report)
    return report


def _name_missing(ranks: Ranks, report: Report) -> None:
    for rank in range(ranks.size):
        if rank not in ranks.members:
            text = f"it didn't reach rank 0 within {ranks.seconds:g} s"
            fix = "See its log, and check its route to MASTER_ADDR. If it is late, raise --wait."
            report.problem("ranks", f"rank {rank}", text, fix)
        elif rank in ranks.silent:
            text = "it stopped answering, so it is dead, frozen or cut off"
            fix = "See its log and dmesg. Reboot the node, or leave it out."
            report.problem("ranks", rank_name(ranks.members[rank]), text, fix)
