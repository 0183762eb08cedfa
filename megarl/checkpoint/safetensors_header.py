"""The start of a safetensors file. The library's own writer needs all tensors in memory."""

import json
import math
import struct
from collections.abc import Mapping

from megarl.models.entry import Shape

_ALIGNMENT = 8
_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "I16": 2}  # the others: 1


def safetensors_header(shapes: Mapping[str, Shape], dtypes: Mapping[str, str]) -> bytes:
    """For a file with the tensors of `shapes`, in that order. `dtypes` has the format's names."""
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * _BYTES.get(dtypes[name], 1)
        header[name] = {"dtype": dtypes[name], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text
