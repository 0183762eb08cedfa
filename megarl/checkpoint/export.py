"""Writing a checkpoint's actor as a Hugging Face folder, a few rows at a time."""

import json
import math
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.disk import sync_folder, write_file
from megarl.checkpoint.folder import MODEL, Checkpoint
from megarl.checkpoint.tensors import Reader, as_bytes
from megarl.errors import RunError
from megarl.models.spec import read_json, read_spec
from megarl.models.table import buffer_names
from megarl.reshard.buckets import plan_buckets

SHARD_BYTES = 5 * 10**9
_SAFETENSORS_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_HEADER_ALIGNMENT = 8


def export(
    checkpoint: Checkpoint, out: Path, dtype: str | None = None, shard_bytes: int = SHARD_BYTES
) -> tuple[str, int]:
    """Writes the actor to `out`, and returns the dtype and the size of the weights in bytes.

    `out` must be absent or empty. It appears whole, or not at all.
    """
    try:
        reader = Reader(checkpoint.path)
        dtype = dtype or reader.roles["actor"].trained_in
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
            draft = Path(scratch) / "model"
            draft.mkdir()
            _copy_model_files(checkpoint.path / MODEL, draft, dtype)
            weight_bytes = _write_weights(reader, draft, dtype, shard_bytes)
            sync_folder(draft)
            draft.rename(out)
        sync_folder(out.parent)
    except OSError as error:
        raise RunError(f"{checkpoint.path} could not be exported to {out}: {error}") from None
    return dtype, weight_bytes


def _copy_model_files(source: Path, folder: Path, dtype: str) -> None:
    """Copies the tokenizer and the config, which then names the exported dtype."""
    config = read_json(source / "config.json") | {"dtype": dtype}
    if "torch_dtype" in config:  # what transformers 4 reads
        config["torch_dtype"] = dtype
    for path in source.iterdir():
        if path.is_file():
            write_file(folder / path.name, [path.read_bytes()])
    _write_json(folder / "config.json", config)


def _write_weights(reader: Reader, folder: Path, dtype: str, shard_bytes: int) -> int:
    """Writes the safetensors files and their index. Returns the size of the weights in bytes."""
    shapes = reader.roles["actor"].shapes
    buffers = buffer_names(read_spec(folder, max_tokens=1))
    dtypes = {name: "float32" if name in buffers else dtype for name in shapes}
    sizes = {
        name: math.prod(shape) * getattr(torch, dtypes[name]).itemsize
        for name, shape in shapes.items()
    }
    shards = plan_buckets(sizes, shard_bytes)

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard_sizes = {name: sizes[name] for name in names}
        write_file(folder / file_name, _safetensors_blocks(reader, shard_sizes, dtypes))
        weight_map |= dict.fromkeys(names, file_name)

    total_size = sum(sizes.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)
    return total_size


def _write_json(path: Path, value: object) -> None:
    write_file(path, [json.dumps(value, indent=2).encode(), b"\n"])


def _safetensors_blocks(
    reader: Reader, sizes: dict[str, int], dtypes: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """The content of a safetensors file with the tensors in `sizes`, a few rows at a time.

    The library's own writer needs all of a file's tensors in memory.
    """
    shapes = reader.roles["actor"].shapes
    yield _safetensors_header(shapes, sizes, dtypes)
    for name in sizes:
        height, *row_shape = shapes[name]
        rows_per_block = max(BOX_ELEMENTS // math.prod(row_shape), 1)
        for first_row in range(0, height, rows_per_block):
            row_count = min(rows_per_block, height - first_row)
            rows = torch.empty(row_count, *row_shape, dtype=getattr(torch, dtypes[name]))
            offsets = [first_row] + [0] * len(row_shape)
            reader.read("actor", "weight", name, offsets, rows)
            yield as_bytes(rows)


def _safetensors_header(
    shapes: dict[str, tuple[int, ...]], sizes: dict[str, int], dtypes: dict[str, str]
) -> bytes:
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, size in sizes.items():
        header[name] = {
            "dtype": _SAFETENSORS_DTYPES[dtypes[name]],
            "shape": shapes[name],
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    return struct.pack("<Q", len(text)) + text
