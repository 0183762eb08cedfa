"""vLLM's worker, made to write down the experts that each token goes to.

vLLM imports this module by name. Its V2 model runner can't return routes by itself.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.gpu_worker import Worker


class RoutingWorker(Worker):
    """After each forward pass, `chosen` has its routes: [tokens, expert layers, k]."""

    def load_model(self, **options: Any) -> None:
        """Hooks the routers before any CUDA graph is captured, so that the graphs copy too."""
        super().load_model(**options)
        runner = self.model_runner
        layers = [
            module for module in runner.get_model().modules() if isinstance(module, MoERunner)
        ]
        router = layers[0].router
        shape = (runner.max_num_tokens, len(layers), router.top_k)
        dtype = torch.uint8 if router.global_num_experts <= 256 else torch.int16
        # Outside the memory that a sleep unmaps.
        self.chosen = torch.zeros(shape, dtype=dtype, device=runner.device)
        for index, layer in enumerate(layers):
            layer.router.set_capture_fn(partial(_write, self.chosen[:, index]))


def _write(target: Tensor, experts: Tensor) -> None:
    """It runs inside vLLM's custom operator, so torch.compile never traces it."""
    target[: len(experts)].copy_(experts)
