"""Hides an installed Transformer Engine from the torch back end.

Megatron uses its optimizer and helpers whenever it can import them, and they need a GPU and a
matching build.
"""

import sys


def apply() -> None:
    sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
