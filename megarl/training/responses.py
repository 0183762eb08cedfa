"""Figures of a pack's whole responses, whose rows the CP ranks share."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp


class PackResponses:
    """Each method takes a value for each row, and gives each row its response's figure."""

    def __init__(self, response_of_row: Tensor, count: int, cp_group: ProcessGroup) -> None:
        self._response_of_row = response_of_row
        self._count = count
        self._cp_group = cp_group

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
            torch.distributed.all_reduce(figures, operation, group=self._cp_group)
        return figures.index_select(0, self._response_of_row).float()
