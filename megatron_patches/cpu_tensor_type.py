"""Makes CPU tensors report type names like torch.cuda.FloatTensor where there is no GPU.

The distributed optimizer and gradient clipping tell dtypes apart by those names.
"""

from typing import Any

import torch


def apply() -> None:
    original_type = torch.Tensor.type

    def cuda_type(self: torch.Tensor, *args: Any, **options: Any) -> Any:
        result = original_type(self, *args, **options)
        return result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) else result

    torch.Tensor.type = cuda_type  # type: ignore[method-assign, assignment]
