"""A model's files with adapters merged in, a few rows at a time, for an export or an engine."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.kernels.merge import add_change
from megarl.models.adapters import A, Adapters, B, sites
from megarl.models.spec import ModelSpec
from megarl.models.stored import Slices, Stored, StoredWeights
from megarl.models.table import buffer_names

_BLOCK_ELEMENTS = 2**23  # that are merged at a time, in float32


class MergedFiles:
    """Reads the tensors of the weight table, and rounds as the trainer does."""

    def __init__(
        self,
        spec: ModelSpec,
        base: StoredWeights,
        adapters: Adapters,
        read_factor: Callable[[str], Tensor],
        precision: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> None:
        """The base and the factors are rounded to `precision` before they are merged."""
        self.shapes = {name: stored.shape for name, stored in base.items()}
        self._base = base
        self._adapters = adapters
        self._sites = {name: site for name, site in sites(spec).items() if site.module in adapters}
        self._buffers = buffer_names(spec)
        self._precision = precision
        self._device = device
        self._file = cache(partial(safe_open, framework="pt"))
        self._factor = lru_cache(maxsize=2)(
            lambda name: read_factor(name).to(device, precision).float()
        )

    def whole(self, name: str) -> Tensor:
        """A tensor as an engine takes it."""
        shape = self.shapes[name]
        dtype = torch.float32 if name in self._buffers else self._precision
        if name not in self._sites:
            return self._open(name)[:].to(self._device, dtype)
        whole = torch.empty(shape, dtype=dtype, device=self._device)
        step = max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)
        for first in range(0, len(whole), step):
            rows = whole[first : first + step]
            rows.copy_(self.rows(name, first, len(rows)))
        return whole

    def rows(self, name: str, first: int, count: int) -> Tensor:
        """A part of a tensor's first dimension. If it has no adapter, it is as stored."""
        base = self._open(name)[first : first + count]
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
        change = (b[first : first + count] @ a).to(self._precision)
        base = base.to(self._device, self._precision)
        return add_change(base, change, self._adapters[site.module].scale)

    def _open(self, name: str) -> Slices:
        """Each file is opened once, because its header may list thousands of experts."""
        stored = self._base[name]
        if type(stored) is not Stored:  # it is unpacked as it is read
            return stored.open()
        return self._file(stored.path).get_slice(stored.name)
