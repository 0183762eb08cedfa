"""A replica that is sent only adapters, and merges them into the base from the model's files."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.adapters import Adapters
from megarl.models.merged import MergedFiles
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights, weights_digest
from megarl.reshard.buckets import plan_buckets
from megarl.rollout.remote.link import Bucket


class AdaptedBase(NamedTuple):
    """What a replica needs beside the adapters' values."""

    files: StoredWeights
    digest: str  # of the files, as the trainer sees them
    adapters: Adapters

    def check(self) -> None:
        """Refuses files that this node lacks, or has in another form."""
        try:
            problem = "are others" if weights_digest(self.files) != self.digest else ""
        except (OSError, SafetensorError) as error:
            problem = f"can't be read ({error})"
        if problem:
            raise InputError(
                f"On a replica's node, the weights of model.path {problem}. Give all nodes the "
                "same files, or set rollout.send_adapters=false."
            )


class Merger:
    """Turns a stream of adapters into a stream of the whole model, experts included."""

    def __init__(
        self,
        base: AdaptedBase,
        config: Config,
        spec: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        base.check()
        self._base = base
        self._spec = spec
        self._dtype = dtype
        self._device = device
        sizes = {name: math.prod(each.shape) * dtype.itemsize for name, each in base.files.items()}
        self._plan = plan_buckets(sizes, int(config.memory.bucket_mib * 2**20))

    def __call__(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        factors = {name: tensor.cpu() for bucket in buckets for name, tensor in bucket.items()}
        files, _, adapters = self._base
        merged = MergedFiles(
            self._spec, files, adapters, factors.__getitem__, self._dtype, self._device
        )
        for names in self._plan:
            yield {name: merged.whole(name) for name in names}
