"""Routing replay in transformers, with none of a router's maths written again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megarl.data.sample import Routes


class Replay(TorchFunctionMode):
    """During one forward pass, each router's top-k picks the experts of `routes`.

    The router then weights them by its own rule. Without routes nothing changes.
    """

    def __init__(self, experts: int, routes: Routes | None) -> None:
        super().__init__()
        self._experts = experts
        self._routes = routes
        self._preferred: list[Tensor] = []

    @property
    def preferred(self) -> np.ndarray:
        """The experts that the routers would have picked, in the shape of routes."""
        return torch.stack(self._preferred, dim=1).cpu().numpy()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # A router with groups has a top-k for those too, over other shapes.
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        layer = len(self._preferred)
        self._preferred.append(result.indices)
        if self._routes is None:
            return result
        scores = args[0]
        given = torch.from_numpy(self._routes[:, layer].astype(np.int64)).to(scores.device)
        return scores.gather(1, given), given


def share_differing(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """Of all tokens and layers in two lists of routes, those with different sets of experts."""
    differs = np.sort(np.concatenate(first)) != np.sort(np.concatenate(second))
    return float(differs.any(axis=-1).mean())
