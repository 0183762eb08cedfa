"""Megatron's process groups for a layout."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import yaml
from megatron.core import parallel_state, tensor_parallel
from torch.distributed import ProcessGroup

from megarl.cluster.layout import SYNC_CHANNELS, Layout
from megarl.cluster.world import World

_SYNC_GROUPS = ("mp", "tp_ep_pp")  # Megatron's names for `model` and `expert_model`


@dataclass(frozen=True)
class ProcessGroups:
    """The groups that this rank belongs to, one for each axis of the layout."""

    world: World
    layout: Layout
    tp: ProcessGroup
    pp: ProcessGroup
    cp: ProcessGroup
    model: ProcessGroup  # TP x PP: one whole copy of the weights, experts aside
    ep: ProcessGroup
    etp: ProcessGroup
    experts: ProcessGroup  # ETP x EP, with ETP ranks adjacent: the ranks that exchange tokens
    expert_model: ProcessGroup  # ETP x EP x PP: one whole copy of the experts
    expert_dp: ProcessGroup  # the ranks that hold the same experts
    dp_ranks: list[int]  # of every rank in the world
    pp_ranks: list[int]  # the same

    @property
    def dp_rank(self) -> int:
        return self.dp_ranks[self.world.rank]

    @property
    def reports(self) -> bool:
        """Whether this rank counts its tokens in metrics. Of those that see a token, one does."""
        return self.tp.rank() == 0 and self.pp.rank() == self.layout.pp - 1


@contextmanager
def form_groups(world: World, layout: Layout) -> Iterator[ProcessGroups]:
    """Sets up Megatron's global groups for the length of the block. All ranks call it."""
    with _nccl_settings(world, layout) as nccl_settings:
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            distributed_timeout_minutes=int(world.timeout.total_seconds() // 60),
            nccl_communicator_config_path=nccl_settings,
        )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # no dropout, so it is never drawn from
    yield ProcessGroups(
        world,
        layout,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        model=parallel_state.get_model_parallel_group(),
        ep=parallel_state.get_expert_model_parallel_group(),
        etp=parallel_state.get_expert_tensor_parallel_group(),
        experts=parallel_state.get_expert_tensor_and_model_parallel_group(),
        expert_model=parallel_state.get_expert_tensor_model_pipeline_parallel_group(),
        expert_dp=parallel_state.get_expert_data_parallel_group(),
        dp_ranks=world.gather(parallel_state.get_data_parallel_rank()),
        # Megatron gives each stage a consecutive run of ranks.
        pp_ranks=[rank * layout.pp // world.size for rank in range(world.size)],
    )
    world.barrier()
    parallel_state.destroy_model_parallel()


@contextmanager
def _nccl_settings(world: World, layout: Layout) -> Iterator[str | None]:
    """A file for Megatron, which narrows the groups that the weight sync uses."""
    if world.device.type != "cuda" or layout.ranks == 1:
        yield None
        return
    settings = {name: {"max_ctas": SYNC_CHANNELS} for name in _SYNC_GROUPS}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(settings, file)
        file.flush()
        yield file.name
