"""Sliding windows for vLLM's attention layers.

vLLM's Qwen models don't read `layer_types`: of a mix of layers, they would run all in full.
So each layer is given its window as it is built, whatever its model asks for.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from megarl.errors import RunError


@contextmanager
def layer_windows(windows: Sequence[int | None]) -> Iterator[None]:
    """A model that vLLM builds in here has these windows. None is full attention."""
    if not any(windows):
        yield
        return
    build = Attention.__init__
    built: dict[int, int | None] = {}

    def build_with_window(layer: Any, *args: Any, prefix: str, **options: Any) -> None:
        index = extract_layer_index(prefix)
        options["per_layer_sliding_window"] = windows[index]
        build(layer, *args, prefix=prefix, **options)
        built[index] = layer.sliding_window

    Attention.__init__ = build_with_window
    try:
        yield
    finally:
        Attention.__init__ = build
    if built != dict(enumerate(windows)):
        raise RunError(
            "vLLM didn't give this model's layers their sliding windows. "
            "Install vllm==0.26.0, or use rollout.engine=embedded."
        )
