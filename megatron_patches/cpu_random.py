"""Gives Megatron the CPU's random state where there is no GPU.

Recompute and sequence parallelism save and restore the GPU's.
"""

from typing import Any

import torch


def _get_state(*args: Any, **options: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_state(state: torch.Tensor, *args: Any, **options: Any) -> None:
    torch.set_rng_state(state)


def apply() -> None:
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = _get_state
    random._set_cuda_rng_state = _set_state
    torch.cuda.get_rng_state = _get_state
    torch.cuda.manual_seed = torch.default_generator.manual_seed  # type: ignore[assignment]
