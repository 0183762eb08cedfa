"""The tensors on disk: Megatron's torch_dist files, and an index of them that isn't a pickle."""

import io
import json
import math
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.checkpoint.folder import INDEX
from megarl.errors import RunError

KINDS = ("weight", "exp_avg", "exp_avg_sq")
Shape = tuple[int, ...]


class Stored(NamedTuple):
    """A box in a file. Its bytes begin at `at`, after their `header`."""

    file: str
    at: int
    offsets: Shape
    sizes: Shape


class Role(NamedTuple):
    """What is saved of one model."""

    shapes: dict[str, Shape]
    dtype: str  # as stored
    trained_in: str
    adam_steps: int  # with none, there are no moments

    @property
    def kinds(self) -> tuple[str, ...]:
        return KINDS if self.adam_steps else KINDS[:1]

    @property
    def bytes(self) -> int:
        elements = sum(map(math.prod, self.shapes.values()))
        return elements * len(self.kinds) * getattr(torch, self.dtype).itemsize


def tensor_key(role: str, kind: str, name: str) -> str:
    return f"{role}/{kind}/{name}"


@cache
def header(sizes: Shape, dtype: torch.dtype) -> bytes:
    """What makes the raw bytes after it a file for torch.load.

    This is torch.save's older stream. Its zip form needs a CRC of its own, and a copy.
    """
    tensor, storage, file = object(), object(), io.BytesIO()
    kind = {torch.float32: torch.FloatStorage, torch.bfloat16: torch.BFloat16Storage}[dtype]
    count, strides = math.prod(sizes), tuple(math.prod(sizes[i + 1 :]) for i in range(len(sizes)))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return ("storage", kind, "0", "cpu", count, None) if value is storage else None

        def reducer_override(self, value: object) -> Any:
            if value is not tensor:
                return NotImplemented
            arguments: tuple[object, ...] = (storage, 0, sizes, strides, False, OrderedDict())
            return torch._utils._rebuild_tensor_v2, arguments

    opening = (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION)
    for value in (*opening, {"little_endian": True}, tensor, ["0"]):
        Pickler(file, 2).dump(value)
    return file.getvalue() + struct.pack("<q", count)


def describe(roles: dict[str, Role], boxes: Iterable[tuple[str, Stored]]) -> dict[str, bytes]:
    """The files that say where each box is: Megatron's three, and ours."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    tensors, places = {}, {}
    for name, role in roles.items():
        properties = dcp.TensorProperties(getattr(torch, role.dtype))
        for kind in role.kinds:
            for tensor, shape in role.shapes.items():
                described = dcp.TensorStorageMetadata(properties, torch.Size(shape), [])
                tensors[tensor_key(name, kind, tensor)] = described
    index: dict[str, list[Stored]] = {key: [] for key in tensors}
    for key, box in boxes:
        dtype, chunks = tensors[key].properties.dtype, tensors[key].chunks
        before, size = len(header(box.sizes, dtype)), math.prod(box.sizes) * dtype.itemsize
        place = _StorageInfo(box.file, box.at - before, before + size)
        places[dcp.MetadataIndex(key, box.offsets, len(chunks))] = place
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
        index[key].append(box)
    for key, described in tensors.items():
        if (found := sum(math.prod(box.sizes) for box in index[key])) != described.size.numel():
            raise RunError(f"the ranks wrote {found} of {described.size.numel()} elements of {key}")
    torch.save({"adam_steps": {n: r.adam_steps for n, r in roles.items()}}, common := io.BytesIO())
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    ours = {"roles": {name: role._asdict() for name, role in roles.items()}, "boxes": index}
    return {
        ".metadata": pickle.dumps(dcp.Metadata(dict(tensors), storage_data=places)),
        "metadata.json": json.dumps(backends | {f"{k}_version": 1 for k in backends}).encode(),
        "common.pt": common.getvalue(),
        INDEX: json.dumps(ours).encode(),
    }


class Reader:
    """Any rectangle of any tensor of a verified checkpoint. It holds one stored box at a time."""

    def __init__(self, path: Path) -> None:
        index = json.loads((path / INDEX).read_bytes())
        self._path, self._boxes = path, index["boxes"]
        self.roles = {
            name: Role(**role | {"shapes": {k: tuple(v) for k, v in role["shapes"].items()}})
            for name, role in index["roles"].items()
        }

    def read(self, role: str, kind: str, name: str, offsets: Sequence[int], out: Tensor) -> None:
        dtype = getattr(torch, self.roles[role].dtype)
        for file, at, corner, sizes in self._boxes[tensor_key(role, kind, name)]:
            shared = [
                (max(a, b), min(a + m, b + n))
                for a, m, b, n in zip(offsets, out.shape, corner, sizes, strict=True)
            ]
            if any(first >= last for first, last in shared):
                continue
            top, bottom = shared[0]
            rows = torch.empty(bottom - top, *sizes[1:], dtype=dtype)
            with (self._path / file).open("rb") as stream:
                stream.seek(at + (top - corner[0]) * rows[0].nbytes)
                if stream.readinto(as_bytes(rows)) != rows.nbytes:
                    raise RunError(f"{self._path / file} was cut short while it was being read.")
            out[_within(shared, offsets)].copy_(rows[_within(shared, (top, *corner[1:]))])


def _within(ranges: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - o, b - o) for (a, b), o in zip(ranges, origin, strict=True))


def as_bytes(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the host, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data
