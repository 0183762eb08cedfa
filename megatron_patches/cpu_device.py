"""Megatron names the GPU outright: in its buffers, schedules, optimizer and tied embeddings.

Without one, each of those names means the CPU. Apex, which only has GPU code, is hidden.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)

    return make


def apply() -> None:
    for name in ("apex", "amp_C", "fused_weight_gradient_mlp_cuda"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # First, because its import compiles TorchScript that must find torch's own functions.
    import megatron.core.models.gpt  # noqa: F401

    for owner, name, value in (
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.Tensor, "cuda", lambda self, *args, **options: self),
        (torch, "zeros", _on_cpu(torch.zeros)),
        (torch, "tensor", _on_cpu(torch.tensor)),
    ):
        setattr(owner, name, value)
