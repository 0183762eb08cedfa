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

_STORAGE_TYPES = {torch.float32: torch.FloatStorage, torch.bfloat16: torch.BFloat16Storage}
_MEGATRON_BACKENDS = {
    "sharded_backend": "torch_dist",
    "common_backend": "torch",
    "sharded_backend_version": 1,
    "common_backend_version": 1,
}


class StoredBox(NamedTuple):
    """A rectangle of a tensor, and its place in a file. The index holds it as a list."""

    file: str
    position: int  # of its first byte, which follows its `box_header`
    offsets: Shape
    sizes: Shape


class StoredRole(NamedTuple):
    """What is saved of one model. The index holds these fields by name."""

    shapes: dict[str, Shape]
    dtype: str  # as stored
    trained_in: str
    adam_steps: int  # with none, there are no moments
    frozen: Sequence[str] = ()  # nor have these tensors any

    def kinds(self, name: str) -> tuple[str, ...]:
        """Those that are stored of a tensor."""
        return KINDS if self.adam_steps and name not in self.frozen else KINDS[:1]

    @property
    def bytes(self) -> int:
        sizes = (math.prod(shape) * len(self.kinds(name)) for name, shape in self.shapes.items())
        return sum(sizes) * getattr(torch, self.dtype).itemsize


def tensor_key(role: str, kind: str, name: str) -> str:
    return f"{role}/{kind}/{name}"


@cache
def box_header(sizes: Shape, dtype: torch.dtype) -> bytes:
    """The bytes that, followed by a box's raw elements, make a file for `torch.load`.

    This is torch.save's older stream. Its zip form needs a CRC of its own, and a copy.
    """
    tensor = object()  # these two stand in for the real ones, which are never made
    storage = object()
    storage_key = "0"
    count = math.prod(sizes)
    strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if value is not storage:
                return None
            return ("storage", _STORAGE_TYPES[dtype], storage_key, "cpu", count, None)

        def reducer_override(self, value: object) -> Any:
            if value is not tensor:
                return NotImplemented
            arguments: tuple[object, ...] = (storage, 0, sizes, strides, False, OrderedDict())
            return torch._utils._rebuild_tensor_v2, arguments

    records = (
        torch.serialization.MAGIC_NUMBER,
        torch.serialization.PROTOCOL_VERSION,
        {"little_endian": True},
        tensor,
        [storage_key],
    )
    file = io.BytesIO()
    for record in records:
        Pickler(file, protocol=2).dump(record)
    return file.getvalue() + struct.pack("<q", count)


def index_files(
    roles: dict[str, StoredRole], boxes: Iterable[tuple[str, StoredBox]]
) -> dict[str, bytes]:
    """The files that say where each box is: Megatron's three, and ours. `boxes` come with keys."""
    shapes: dict[str, Shape] = {}
    dtypes: dict[str, torch.dtype] = {}
    for role_name, role in roles.items():
        for name, shape in role.shapes.items():
            for kind in role.kinds(name):
                key = tensor_key(role_name, kind, name)
                shapes[key] = shape
                dtypes[key] = getattr(torch, role.dtype)

    boxes_by_key: dict[str, list[StoredBox]] = {key: [] for key in shapes}
    for key, box in boxes:
        boxes_by_key[key].append(box)
    for key, shape in shapes.items():
        written = sum(math.prod(box.sizes) for box in boxes_by_key[key])
        if written != math.prod(shape):
            raise RunError(f"the ranks wrote {written} of {math.prod(shape)} elements of {key}")

    common = io.BytesIO()
    torch.save({"adam_steps": {name: role.adam_steps for name, role in roles.items()}}, common)
    index = {"roles": {name: role._asdict() for name, role in roles.items()}, "boxes": boxes_by_key}
    return {
        ".metadata": _torch_metadata(shapes, dtypes, boxes_by_key),
        "metadata.json": json.dumps(_MEGATRON_BACKENDS).encode(),
        "common.pt": common.getvalue(),
        INDEX: json.dumps(index).encode(),
    }


def _torch_metadata(
    shapes: dict[str, Shape], dtypes: dict[str, torch.dtype], boxes: dict[str, list[StoredBox]]
) -> bytes:
    """The index in the form that torch.distributed.checkpoint reads."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    tensors: dict[str, Any] = {}
    locations = {}
    for key, shape in shapes.items():
        dtype = dtypes[key]
        chunks = []
        for number, box in enumerate(boxes[key]):
            header_bytes = len(box_header(box.sizes, dtype))
            data_bytes = math.prod(box.sizes) * dtype.itemsize
            locations[dcp.MetadataIndex(key, box.offsets, number)] = _StorageInfo(
                box.file, box.position - header_bytes, header_bytes + data_bytes
            )
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
        properties = dcp.TensorProperties(dtype)
        tensors[key] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
    return pickle.dumps(dcp.Metadata(tensors, storage_data=locations))


class Reader:
    """Reads any rectangle of any tensor of a verified checkpoint, one stored box at a time."""

    def __init__(self, path: Path) -> None:
        index = json.loads((path / INDEX).read_bytes())
        self._path = path
        self._boxes = index["boxes"]
        self.roles: dict[str, StoredRole] = {}
        for role_name, fields in index["roles"].items():
            fields["shapes"] = {name: tuple(shape) for name, shape in fields["shapes"].items()}
            self.roles[role_name] = StoredRole(**fields)

    def read(self, role: str, kind: str, name: str, offsets: Sequence[int], out: Tensor) -> None:
        """Fills `out` with the rectangle of its shape that begins at `offsets` of a tensor."""
        dtype = getattr(torch, self.roles[role].dtype)
        for box in map(StoredBox._make, self._boxes[tensor_key(role, kind, name)]):
            overlap = _overlap(box, offsets, out.shape)
            if not all(overlap):
                continue
            rows = self._read_rows(box, overlap[0], dtype)
            rows_offsets = (overlap[0].start, *box.offsets[1:])
            out[_slices(overlap, offsets)].copy_(rows[_slices(overlap, rows_offsets)])

    def _read_rows(self, box: StoredBox, wanted: range, dtype: torch.dtype) -> Tensor:
        """Some rows of a box. `wanted` counts them as the whole tensor does."""
        rows = torch.empty(len(wanted), *box.sizes[1:], dtype=dtype)
        skipped_rows = wanted.start - box.offsets[0]
        path = self._path / box.file
        with path.open("rb") as file:
            file.seek(box.position + skipped_rows * rows[0].nbytes)
            if file.readinto(as_bytes(rows)) != rows.nbytes:
                raise RunError(f"{path} was cut short while it was being read.")
        return rows


def _overlap(box: StoredBox, offsets: Sequence[int], sizes: Sequence[int]) -> list[range]:
    """The indices that a box shares with a rectangle, in each dimension."""
    overlap = []
    for start, size, box_start, box_size in zip(
        offsets, sizes, box.offsets, box.sizes, strict=True
    ):
        overlap.append(range(max(start, box_start), min(start + size, box_start + box_size)))
    return overlap


def _slices(ranges: list[range], origin: Sequence[int]) -> tuple[slice, ...]:
    """Ranges of a whole tensor, as slices of a rectangle of it that begins at `origin`."""
    return tuple(
        slice(indices.start - offset, indices.stop - offset)
        for indices, offset in zip(ranges, origin, strict=True)
    )


def as_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the host, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data
