"""How much KV cache a sequence takes in an engine, in numbers on one GPU."""

import math
from collections import Counter

from megarl.models.blocks.block import Cache


def kept(caches: Counter[Cache], tokens: float, unread: float = 0) -> float:
    """The cache of `tokens` tokens. A sliding layer keeps its window, and `unread` more."""
    total = 0.0
    for cache, layers in caches.items():
        length = tokens if cache.window is None else min(tokens, cache.window + unread)
        total += layers * (cache.width * length + cache.state)
    return total


def as_vllm_groups(caches: Counter[Cache], block: int) -> Counter[Cache]:
    """The layers with the unused ones that vLLM adds, to make equal groups of each kind.

    Beside layers with a state, vLLM enlarges its blocks, in steps of `block` tokens, until one
    holds a state. A sequence may then leave nearly a whole one unused in each other layer.
    """
    state = max(cache.state for cache in caches)
    if state:
        step = block * max(cache.width for cache in caches)
        page = math.ceil(state / step) * step
        caches = Counter({cache._replace(state=page): count for cache, count in caches.items()})
    fewest = min(caches.values())
    most = max(caches.values())
    group = most if most < 1.5 * fewest else fewest
    return Counter({cache: math.ceil(layers / group) * group for cache, layers in caches.items()})


def whole(caches: Counter[Cache], tokens: float) -> float:
    """The cache of `tokens` tokens, in an engine that forgets none of them."""
    return kept(caches, tokens, unread=math.inf)
