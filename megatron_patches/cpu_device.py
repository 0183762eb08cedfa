"""Runs Megatron's buffers, schedules, optimizer and tied embeddings on the CPU.

They name the GPU outright. Without one, each of those names means the CPU. Apex, which only has
GPU code, is hidden.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

# The modules that pass device="cuda" to torch.zeros or torch.tensor.
_MODULES = ("pipeline_parallel.schedules", "optimizer.optimizer", "optimizer.clip_grads", "utils")


class _TorchOnCpu:
    """A stand-in for `torch` in those modules alone, which makes "cuda" tensors on the CPU.

    Replacing torch's own factories would blind `with torch.device(...)` to them, and
    transformers would then load models with uninitialised RoPE frequencies.
    """

    def __getattr__(self, name: str) -> Any:
        value = getattr(torch, name)
        return partial(self._create_on_cpu, value) if name in ("zeros", "tensor") else value

    @staticmethod
    def _create_on_cpu(
        factory: Callable[..., torch.Tensor], *args: Any, **options: Any
    ) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)


def apply() -> None:
    for name in ("apex", "amp_C", "fused_weight_gradient_mlp_cuda"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    for name in _MODULES:
        module: Any = import_module(f"megatron.core.{name}")
        module.torch = _TorchOnCpu()
    torch.cuda.current_device = lambda: torch.device("cpu")  # type: ignore[assignment, return-value]
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.cuda = lambda self, *args, **options: self  # type: ignore[method-assign]
