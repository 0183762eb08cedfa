"""Routing replay in transformers, with none of a router's maths written again."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megarl.data.sample import Routes, Sample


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


def context_weights(samples: Sequence[Sample]) -> np.ndarray:
    """For each routed token, one over the number of tokens that end the same sequence of ids.

    Such copies, as in a shared prompt, break a near-tie alike. Together they are one observation.
    """
    contexts: list[int] = []
    for sample in samples:
        ids = [*sample.prompt_ids.tolist(), *sample.response_ids[:-1].tolist()]
        contexts += accumulate(ids, lambda before, token: hash((before, token)))
    copies = Counter(contexts)
    return np.array([1 / copies[context] for context in contexts])


def share_differing(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], weights: np.ndarray
) -> float:
    """Of all tokens and layers in two lists of routes, those with different sets of experts."""
    differs = np.sort(np.concatenate(first)) != np.sort(np.concatenate(second))
    return float(np.average(differs.any(axis=-1).mean(axis=1), weights=weights))
