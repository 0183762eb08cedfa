"""The bytes that NCCL takes on a GPU, which it keeps for the whole run."""

import math

from megarl.cluster.layout import SYNC_CHANNELS
from megarl.memory.hardware import GIB
from megarl.memory.setup import Setup

# Fitted on an H100.
COMMUNICATOR = 0.475 * GIB  # NCCL's buffers for one group of ranks
THIN_COMMUNICATOR = 0.03 * GIB  # between nodes of one GPU, where it opens few channels
# From NCCL's source. An all-to-all connects all of a group's ranks on a node, even for no bytes.
CHANNEL = 12 * 2**20  # to one of them, and back
CHANNELS = 32  # for each, over NVLink. PCIe and the network take too few to count
_NVLINK = 100  # GB/s, at least


def trainer_nccl(setup: Setup) -> float:
    """NCCL's buffers for all the groups that a trainer is in."""
    layout = setup.layout
    # Gradients and their norm are reduced even where a rank is alone in its group.
    always = [layout.dp * layout.cp, layout.ranks]
    engines = 1 + layout.engine_gpus if setup.split else layout.engine_tp
    others = [layout.tp, layout.cp, engines, layout.tp * layout.pp, *[layout.pp] * 3]
    if setup.work.spec.router:
        exchange = layout.ep * layout.etp
        one_copy = exchange * layout.pp
        always.append(layout.expert_dp)
        others += [exchange, one_copy]  # for tokens, and for the weight sync
        others += [one_copy] if setup.split else []  # its link
    shared = sum(size > 1 for size in always + others)
    each = THIN_COMMUNICATOR if setup.hardware.local + setup.engines_beside == 1 else COMMUNICATOR
    pairs = _channel_bytes(setup) * _trainer_channels(setup)
    return COMMUNICATOR * always.count(1) + each * shared + pairs


def engine_nccl(setup: Setup) -> float:
    """The same, for an engine that has a GPU to itself."""
    tp = setup.layout.engine_tp
    links = 2 if setup.work.spec.router else 1
    pairs = _channel_bytes(setup) * SYNC_CHANNELS * links * (tp - 1)
    return COMMUNICATOR * (2 if tp > 1 else 1) + pairs


def _trainer_channels(setup: Setup) -> int:
    """Those of a trainer's all-to-alls, to other ranks on its node."""
    layout = setup.layout
    work = setup.work

    def on_node(size: int, stride: int = 1) -> int:
        """Of a group whose ranks lie so far apart."""
        return min(size, max(setup.hardware.local // stride, 1))

    stages = on_node(layout.pp, layout.ranks // layout.pp)
    exchange = on_node(layout.ep * layout.etp)
    token_peers = (on_node(layout.cp, layout.tp) - 1) + (exchange - 1)
    expert_peers = exchange * stages - 1 if work.spec.router else 0
    sync_peers = 0
    if setup.split:  # a link for each replica that this copy of the experts serves
        replicas = layout.engine_gpus // layout.engine_tp
        sync_peers = math.ceil(replicas / layout.expert_dp) * expert_peers
    elif work.generate:
        if not work.config.rollout.sync_whole:
            sync_peers += on_node(layout.tp) * stages - 1
        if layout.pp > 1:  # or the experts go by the tokens' group
            sync_peers += expert_peers
    return CHANNELS * token_peers + SYNC_CHANNELS * sync_peers


def _channel_bytes(setup: Setup) -> int:
    return CHANNEL if setup.hardware.card.link >= _NVLINK else 0
