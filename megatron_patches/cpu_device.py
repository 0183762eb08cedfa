"""Megatron names the GPU outright: in its buffers, schedules, optimizer and tied embeddings.

Without one, each of those names means the CPU. Apex, which only has GPU code, is hidden.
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
    """Stands for torch in those modules alone.

    Replacing torch's own factories would blind `with torch.device(...)` to them, and
    transformers would then load models with uninitialised RoPE frequencies.
    """

    def __getattr__(self, name: str) -> Any:
        value = getattr(torch, name)
        return partial(self._make, value) if name in ("zeros", "tensor") else value

    @staticmethod
    def _make(factory: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)


def apply() -> None:
    for name in ("apex", "amp_C", "fused_weight_gradient_mlp_cuda"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    for owner, name, value in (
        *((import_module(f"megatron.core.{m}"), "torch", _TorchOnCpu()) for m in _MODULES),
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.Tensor, "cuda", lambda self, *args, **options: self),
    ):
        setattr(owner, name, value)
