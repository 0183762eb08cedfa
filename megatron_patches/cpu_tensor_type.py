"""The distributed optimizer and gradient clipping tell dtypes by names like torch.cuda.FloatTensor.

Without a GPU, CPU tensors answer to those names.
"""

from typing import Any

import torch


def apply() -> None:
    real = torch.Tensor.type

    def type_(self: torch.Tensor, *args: Any, **options: Any) -> Any:
        result = real(self, *args, **options)
        return result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) else result

    torch.Tensor.type = type_  # type: ignore[method-assign, assignment]
