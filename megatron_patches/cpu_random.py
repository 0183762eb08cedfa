"""Recompute and sequence parallelism save and restore the GPU's random state.

Without a GPU they use the CPU's.
"""

from typing import Any

import torch


def _get(*args: Any, **options: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set(state: torch.Tensor, *args: Any, **options: Any) -> None:
    torch.set_rng_state(state)


def apply() -> None:
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state, random._set_cuda_rng_state = _get, _set
    torch.cuda.get_rng_state = _get
    torch.cuda.manual_seed = torch.default_generator.manual_seed  # type: ignore[assignment]
