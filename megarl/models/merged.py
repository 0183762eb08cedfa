"""A model's files with adapters merged in, a few rows at a time, for an export or an engine."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from megarl.models.adapters import A, Adapters, B, sites
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights


class MergedFiles:
    """Reads the tensors of the weight table, and rounds as the trainer does."""

    def __init__(
        self,
        spec: ModelSpec,
        base: StoredWeights,
        adapters: Adapters,
        read_factor: Callable[[str], Tensor],
        precision: torch.dtype,
    ) -> None:
        """The base and the factors are rounded to `precision` before they are merged."""
        self.shapes = {name: stored.shape for name, stored in base.items()}
        self._base = base
        self._adapters = adapters
        self._sites = {name: site for name, site in sites(spec).items() if site.module in adapters}
        self._precision = precision
        self._factor = lru_cache(maxsize=2)(lambda name: read_factor(name).to(precision).float())

    def rows(self, name: str, first: int, count: int) -> Tensor:
        """A part of a tensor's first dimension. The caller rounds the merged float32 rows."""
        base = self._base[name].open()[first : first + count]
        site = self._sites.get(name)
        if site is None:
            return base
        a = self._factor(site.module + A)
        b = self._factor(site.module + B)
        if site.expert is not None:
            a = a[site.expert]
            b = b[site.expert, site.first_row :]
        if base.ndim == 3:
            a = a[first : first + count]
        change = b[first : first + count] @ a
        return base.to(self._precision).float().add(change, alpha=self._adapters[site.module].scale)
