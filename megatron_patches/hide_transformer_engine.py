"""Megatron uses Transformer Engine's optimizer and helpers whenever it can import them.

They need a GPU and a matching build, so an installed copy must not reach the torch back end.
"""

import sys


def apply() -> None:
    sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
