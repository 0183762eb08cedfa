"""Figures of whole responses, whose rows the CP ranks share."""

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from megarl.cluster.groups import ProcessGroups
from megarl.data.sample import Key
from megarl.training.batch import Update


class PackResponses:
    """Each method takes a value for each row, and gives each row its response's figure."""

    def __init__(
        self,
        response_of_row: Tensor,
        count: int,
        cp_group: ProcessGroup,
        device: torch.device | None = None,
    ) -> None:
        """`device` is where the group reduces, if the rows are elsewhere."""
        self._response_of_row = response_of_row
        self._count = count
        self._cp_group = cp_group
        self._device = device or response_of_row.device

    def sum(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(self._count, *values.shape[1:], dtype=torch.float64)
        sums.index_add_(0, self._response_of_row, values.double())
        return self._for_rows(sums, ReduceOp.SUM)

    def mean(self, values: Tensor) -> Tensor:
        total, tokens = self.sum(torch.stack([values, torch.ones_like(values)], 1)).unbind(1)
        return total / tokens

    def max(self, values: Tensor) -> Tensor:
        largest = values.new_full((self._count,), -torch.inf)
        largest.scatter_reduce_(0, self._response_of_row.long(), values, "amax")
        return self._for_rows(largest, ReduceOp.MAX)

    def _for_rows(self, figures: Tensor, operation: ReduceOp.RedOpType) -> Tensor:
        if self._cp_group.size() > 1:
            reduced = figures.to(self._device)
            torch.distributed.all_reduce(reduced, operation, group=self._cp_group)
            figures = reduced.to(figures.device)
        return figures.index_select(0, self._response_of_row).float()


def joined(update: Update, groups: ProcessGroups) -> tuple[dict[str, Tensor], PackResponses]:
    """The columns and the responses of all of an update's packs as one, on the host."""
    packs = update.packs
    columns = {
        name: torch.from_numpy(np.concatenate([pack.columns[name] for pack in packs]))
        for name in packs[0].columns
    }
    numbers: dict[Key, int] = {}  # an episode's lines have one key
    of_rows = []
    for pack, lines in zip(packs, update.samples, strict=True):
        of_lines = [numbers.setdefault(line.key, len(numbers)) for line in lines]
        of_rows.append(np.array(of_lines, np.intp)[pack.responses])
    rows = torch.from_numpy(np.concatenate(of_rows))
    return columns, PackResponses(rows, max(len(numbers), 1), groups.cp, groups.world.device)
